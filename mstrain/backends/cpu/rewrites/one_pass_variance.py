"""Sums of deviations, and of their squares, without waiting for the mean.

A variance takes two passes over a batch, and the second finds nothing in the cache. In float64
the sums of x and of x squared give the variance after the first, to about 1e-14 of the squared
mean. The rounding of a matrix product disturbs its result's variance about as much, so only such
results take this path. Raw data, such as timestamps, takes two passes.
"""

from __future__ import annotations

from math import inf

from mstrain.core import primitives as p
from mstrain.core.dtypes import float32, float64
from mstrain.core.graph import Node
from mstrain.core.shapes import Shape
from mstrain.core.tensor import Tensor

FEWEST_ELEMENTS = 65_536
"""A smaller tensor is still in the cache for a second pass."""


def sum_of_deviations(terms: Tensor, *, axes: Shape, **_: bool) -> Tensor | None:
    """sum(x - c) or sum((x - c) ** 2) over the batch, where c is the same for all terms."""
    node = terms.node
    assert node is not None
    is_squared = node.primitive is p.mul and node.inputs[0] is node.inputs[1]
    deviations = node.inputs[0] if is_squared else node
    if deviations.primitive is not p.sub or terms.dtype != float32 or 0 not in axes:
        return None
    values, centre = map(Tensor.wrap, deviations.inputs)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(terms.shape))
    if terms.size < FEWEST_ELEMENTS or values.shape != terms.shape or centre.shape != kept:
        return None
    if not _follows_product(deviations.inputs[0]):
        return None
    values, centre = values.astype(float64), centre.astype(float64)
    count = terms.size // centre.size
    total = p.reduce_sum(values, axes=axes)
    excess = total - centre * count
    if is_squared:
        squares = p.reduce_sum(values * values, axes=axes)
        # Where a value is infinite the other sums are too, and inf - inf would be NaN.
        others = p.where(squares == inf, centre, total + excess)
        excess = p.maximum(squares - centre * others, 0)
    return excess.astype(float32)


def _follows_product(node: Node) -> bool:
    waiting, seen = [node], {node}
    while waiting:
        if isinstance((node := waiting.pop()).primitive, p.Contract):
            return True
        waiting += set(node.inputs) - seen
        seen.update(node.inputs)
    return False
