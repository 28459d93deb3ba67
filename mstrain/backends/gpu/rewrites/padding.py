"""Pad the odd widths of large products, such as a vocabulary of 50,257.

Rows that do not start on 16 bytes rule out cuBLASLt's fast kernels, and our own vector loads.
"""

from __future__ import annotations

from math import prod

from mstrain.core import primitives as p
from mstrain.core.dtypes import FLOATS
from mstrain.core.tensor import Tensor

MULTIPLE = 8
NARROWEST = 128
FEWEST_USES = 64
"""Padding copies a factor, which pays only if the product uses each element this often."""
SHORTEST_ROW_BYTES = 4096


def row_padding(row_bytes: int) -> int:
    """Long rows of floats are aligned for as many lanes as a vector of halves has."""
    return -row_bytes % (MULTIPLE * 4) if row_bytes >= SHORTEST_ROW_BYTES and row_bytes % 16 else 0


def padded_product(left: Tensor, right: Tensor, *, equation: str) -> Tensor | None:
    labels = p.Equation.parse(equation)
    sizes = labels.sizes(left.shape, right.shape)
    sides = (prod(sizes[n] for n in each) for each in (labels.rows, labels.columns, labels.summed))
    last = {part[-1] for part in labels if part} - set(labels.batch)
    added = {n: -sizes[n] % MULTIPLE for n in last if sizes[n] >= NARROWEST}
    if left.dtype not in FLOATS or min(sides) < FEWEST_USES or not any(added.values()):
        return None

    def padded(x: Tensor, own: str) -> Tensor:
        for axis, label in enumerate(own):
            x = p.pad.along(x, axis, 0, added[label]) if added.get(label) else x
        return x

    product = p.contract(padded(left, labels.left), padded(right, labels.right), equation=equation)
    return product[tuple(slice(sizes[label]) for label in labels.result)]
