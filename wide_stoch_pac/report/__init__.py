"""A run in words and in plots: the summary, the page and the figures."""
