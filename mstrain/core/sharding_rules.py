"""Sharding rules: how the axes of a primitive's inputs and result correspond."""

from collections.abc import Mapping, Sequence
from math import gcd
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from mstrain.core.shapes import Shape

Label: TypeAlias = str | int
Term: TypeAlias = Sequence[Label | None]
"""A label for each axis of a tensor. None marks an axis that the primitive needs whole."""


class Labels(NamedTuple):
    """Einsum-like labels. If all axes of a label are sharded alike, the shards are independent.

    A label that the result lacks is reduced over.
    """

    inputs: Sequence[Term]
    result: Term
    linear: Sequence[Sequence[int]] = ()
    """Sets of inputs in which the primitive is linear, so that partial sums may pass through."""
    summed: bool = True
    """Whether the parts of a reduction add up. If not, the primitive itself combines them."""
    blocks: Mapping[Label, int] = MappingProxyType({})
    """The number of blocks, for each label whose axes can only be cut between blocks."""

    def units(self, result: Shape, *inputs: Shape) -> dict[Label, int]:
        """Count, for each label, the most equal shards into which all its axes can be cut."""
        units = dict(self.blocks)
        for term, shape in zip((self.result, *self.inputs), (result, *inputs), strict=True):
            for label, size in zip(term, shape, strict=True):
                if label is not None:
                    units[label] = gcd(units.get(label, 0), size)
        return units


class Part(NamedTuple):
    """One device's shard of an operation."""

    shape: Shape
    """The shape of the device's shard of the result."""
    spans: Mapping[Label, range]
    """The range of blocks that the device holds, for each sharded label."""
    units: Mapping[Label, int]


def aligned(result: Shape, *inputs: Shape, linear: Sequence[Sequence[int]] = ()) -> Labels:
    """Label axes as NumPy broadcasts them: from the last, leaving out those that repeat."""
    terms = [
        [
            axis if size == result[axis] != 1 else None
            for axis, size in enumerate(shape, len(result) - len(shape))
        ]
        for shape in (*inputs, result)
    ]
    return Labels(terms[:-1], terms[-1], linear)


def all_but(rank: int, *whole: int) -> list[Label | None]:
    """Label each axis by its number, except those that cannot be sharded."""
    return [None if axis in whole else axis for axis in range(rank)]
