"""The inequalities, the kinds of certificate and every charge to K and δ, in plain floats. Knows nothing of torch."""
