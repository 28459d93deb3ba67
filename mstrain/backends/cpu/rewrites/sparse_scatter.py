"""The gradient of a large embedding, stored only for the rows that a batch touches."""

from __future__ import annotations

from math import prod

from mstrain.core import primitives as p
from mstrain.core.dtypes import int32, int64
from mstrain.core.tensor import Tensor

SPARSENESS = 4
"""At most one row in this many is touched."""
SHORTEST_ROW = 16


def scatter_add(updates: Tensor, indices: Tensor, *, axis: int, size: int) -> Tensor | None:
    """Add up into one row for each index, after a row of zeros. Readers look their rows up."""
    count, row = indices.size, updates.shape[indices.ndim :]
    # Finding equal indices compares all pairs, which must cost less than clearing the table.
    if axis or prod(row) < SHORTEST_ROW or count * SPARSENESS > size or count**2 > size * prod(row):
        return None
    if count == 1:  # nothing to compare
        return None
    indices = indices.reshape(-1).astype(int64)
    rows = p.where(indices < 0, indices + size, indices).clamp(-1, size).astype(int32)
    own = p.iota(size=count, dtype=int32) + 1
    first = p.where(rows.reshape(-1, 1) == rows, own, count).min(1)
    totals = p.scatter_add(updates.reshape(count, *row), first, axis=0, size=count + 1)
    slots = p.scatter_add(p.where(first == own, own, 0), indices, axis=0, size=size)
    return p.gather(totals, slots, axis=0)
