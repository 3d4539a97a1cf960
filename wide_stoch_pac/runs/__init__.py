"""`Run`, `load` and `verify`."""
