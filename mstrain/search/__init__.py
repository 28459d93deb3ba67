"""Searching for a config's best values."""
