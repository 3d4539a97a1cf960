"""Weights, layers, priors, moments and what a prior has seen. Knows nothing of data sets or objectives."""
