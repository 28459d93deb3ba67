"""Which part of a tensor each rank holds.

The ranks form a mesh with one axis for each prime factor of their number, so that any way of
sharing them among a tensor's axes is a way of sharing mesh axes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from mstrain.core.shapes import Shape


class MeshAxis(NamedTuple):
    stride: int
    size: int

    def place(self, rank: int) -> int:
        return rank // self.stride % self.size


def mesh_axes(devices: int) -> tuple[MeshAxis, ...]:
    """The mesh of that many devices, the axis of the longest stride first."""
    if devices == 1:
        return ()
    size = next(factor for factor in range(2, devices + 1) if devices % factor == 0)
    return MeshAxis(devices // size, size), *mesh_axes(devices // size)


def rank_count(axes: Iterable[MeshAxis]) -> int:
    return prod(axis.size for axis in axes)


def peers(rank: int, axes: Sequence[MeshAxis]) -> tuple[int, ...]:
    """The ranks that differ from this one only along `axes`, in the order of their parts."""
    first = rank - sum(axis.place(rank) * axis.stride for axis in axes)
    steps = product(*(range(0, axis.size * axis.stride, axis.stride) for axis in axes))
    return tuple(first + sum(step) for step in steps)


class Cut(NamedTuple):
    """An axis seen as `units` equal pieces, which each mesh axis in turn shares out further.

    Where pieces are left over, the first ranks get one more. A rank may get none.
    """

    axes: tuple[MeshAxis, ...] = ()
    units: int = 1

    @staticmethod
    def of(axes: Sequence[MeshAxis], units: int) -> Cut:
        """Return the canonical form, in which an even cut has as many units as parts."""
        parts = rank_count(axes)
        return Cut(tuple(axes), units if units % parts else parts)

    @property
    def parts(self) -> int:
        return rank_count(self.axes)

    @property
    def is_even(self) -> bool:
        return self.units == self.parts

    def coarser(self, depth: int) -> Cut:
        """The cut by the first mesh axes alone."""
        return Cut.of(self.axes[:depth], self.units)

    def shared(self, other: Cut) -> Cut:
        """The finest cut whose parts contain those of both."""
        depths = range(min(len(self.axes), len(other.axes)), -1, -1)
        return next(self.coarser(n) for n in depths if self.coarser(n) == other.coarser(n))

    def span(self, size: int, rank: int) -> range:
        """The rank's part of an axis of `size` elements. Rank 0 has a longest one."""
        start, count = 0, self.units
        for axis in self.axes:
            (each, left_over), place = divmod(count, axis.size), axis.place(rank)
            start, count = start + place * each + min(place, left_over), each + (place < left_over)
        return range(start * size // self.units, (start + count) * size // self.units)


WHOLE = Cut()


class Sharding(NamedTuple):
    """Along each mesh axis a tensor is cut, or a partial sum, or else replicated."""

    cuts: tuple[Cut, ...]
    partial: frozenset[MeshAxis] = frozenset()

    @staticmethod
    def whole(shape: Shape) -> Sharding:
        return Sharding((WHOLE,) * len(shape))

    @staticmethod
    def by_rows(shape: Shape, devices: int) -> Sharding:
        return Sharding.whole(shape).with_cut(0, Cut.of(mesh_axes(devices), shape[0]))

    @property
    def cut_by(self) -> frozenset[MeshAxis]:
        return frozenset(axis for cut in self.cuts for axis in cut.axes)

    def with_cut(self, axis: int, cut: Cut) -> Sharding:
        return Sharding((*self.cuts[:axis], cut, *self.cuts[axis + 1 :]), self.partial)

    def shared(self, other: Sharding) -> Sharding:
        """The finest layout from which each rank can slice its parts of both."""
        return Sharding(tuple(map(Cut.shared, self.cuts, other.cuts)))

    def region(self, shape: Shape, rank: int) -> tuple[range, ...]:
        return tuple(cut.span(size, rank) for cut, size in zip(self.cuts, shape, strict=True))

    def slices(self, shape: Shape, rank: int) -> tuple[slice, ...]:
        return tuple(slice(span.start, span.stop) for span in self.region(shape, rank))

    def part_shape(self, shape: Shape, rank: int) -> Shape:
        return tuple(map(len, self.region(shape, rank)))


@dataclass(frozen=True)
class ParallelConfig:
    """The parallel configuration: how a graph is sharded, and for which rank."""

    devices: int
    rank: int = 0
    by_strategies: bool = False
    """Whether shard strategies count. Without any, the batch is divided among all devices."""
    split_state_from: int | None = None
    """The bytes from which an optimizer's slot is split among its replicas, if at all."""
