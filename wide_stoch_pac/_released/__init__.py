"""Released paths and names, and whatever only they or an old format need."""
