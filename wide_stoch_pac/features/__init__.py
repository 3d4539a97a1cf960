"""Feature maps that have seen none of the data."""
