"""Keep the memory that a pynative step frees, for the next step."""

import ctypes
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MOST_KEPT_BYTES = 1 << 30
LARGEST_KEPT_BYTES = 1 << 25
"""The most that glibc allows."""


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the system, which would double a step's time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BYTES)
        mallopt(M_TRIM_THRESHOLD, MOST_KEPT_BYTES)
