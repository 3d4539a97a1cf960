"""Gaussian weights for a module of the user's own."""
