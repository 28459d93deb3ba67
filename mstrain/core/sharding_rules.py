"""How a primitive's axes correspond, which is all that sharding needs to know of it."""

from collections.abc import Mapping, Sequence
from math import gcd
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from mstrain.core.shapes import Shape

Label: TypeAlias = str | int
Term: TypeAlias = Sequence[Label | None]
"""A label for each axis of a tensor. None marks an axis that the primitive needs whole."""


class Labels(NamedTuple):
    """As in einsum. Cut all axes of one label alike, and each part can be computed on its own.

    A label that the result lacks is reduced over.
    """

    inputs: Sequence[Term]
    result: Term
    linear: Sequence[Sequence[int]] = ()
    """Sets of inputs in which the primitive is linear, so that partial sums may pass through."""
    summed: bool = True
    """Whether the parts of a reduction add up. If not, the primitive itself combines them."""
    blocks: Mapping[Label, int] = MappingProxyType({})
    """For a label whose axes consist of blocks that cannot be cut, how many there are."""

    def units(self, result: Shape, *inputs: Shape) -> dict[Label, int]:
        """For each label, the most pieces of equal size into which all its axes can be cut."""
        units = dict(self.blocks)
        for term, shape in zip((self.result, *self.inputs), (result, *inputs), strict=True):
            for label, size in zip(term, shape, strict=True):
                if label is not None:
                    units[label] = gcd(units.get(label, 0), size)
        return units


class Part(NamedTuple):
    """One device's share of an operation."""

    shape: Shape
    """Of its part of the result."""
    spans: Mapping[Label, range]
    """For each label that is cut, which of its units the device has."""
    units: Mapping[Label, int]


def aligned(result: Shape, *inputs: Shape, linear: Sequence[Sequence[int]] = ()) -> Labels:
    """The labels of NumPy's broadcasting: axes match from the last, unless they are repeated."""
    terms = [
        [
            axis if size == result[axis] != 1 else None
            for axis, size in enumerate(shape, len(result) - len(shape))
        ]
        for shape in (*inputs, result)
    ]
    return Labels(terms[:-1], terms[-1], linear)


def all_but(rank: int, *whole: int) -> list[Label | None]:
    """Each axis labelled by its number, except those that are needed whole."""
    return [None if axis in whole else axis for axis in range(rank)]
