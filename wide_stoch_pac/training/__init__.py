"""Losses, objectives and optimisers. Nothing here can make a certificate false."""
