"""Loops and branches as nodes with subgraphs, and recomputation."""
