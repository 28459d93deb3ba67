"""Passes over kernels: fusion, splitting, ordering and memory planning."""
