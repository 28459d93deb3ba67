"""Compiling, linking and running the kernels of a plan."""
