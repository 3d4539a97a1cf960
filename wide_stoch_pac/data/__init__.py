"""Containers, canonical forms, hashes and named data sets. Knows nothing of networks."""
