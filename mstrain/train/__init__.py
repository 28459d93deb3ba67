"""Assembling an experiment from a config, training it, and keeping the results."""
