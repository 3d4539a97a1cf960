"""The record of a run, its formats and its files."""
