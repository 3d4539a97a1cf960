"""The flags and the commands of `wide-stoch-pac`."""
