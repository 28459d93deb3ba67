"""Mapping kernels to threads, and grouping small ones into one launch."""
