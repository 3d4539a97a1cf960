"""What a certificate measures, and the guards that keep the prior blind to the certified rows."""
