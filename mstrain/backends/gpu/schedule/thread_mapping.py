"""Share a kernel's iteration space among threads, so that neighbours read neighbouring memory."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd

from mstrain.backends.gpu.codegen.int_ranges import spans_of
from mstrain.compiler.kernel import EFFECTS, REDUCTIONS, Access, Kernel
from mstrain.compiler.kernels.split_reduction import part_count
from mstrain.core.shapes import ceil_div

WARP = 32
BLOCK = 256
"""Threads in every block, so that any kernels can share a launch."""
VECTOR_BYTES = 16
MOST_LANES = 8
FEWEST_VECTORS = 8
"""A row of so many vectors may end in one that is not full."""
NARROWEST_TILE = 8
"""So many threads side by side fill a memory sector with floats, or a cache line with vectors."""
MOST_TERMS = 32
"""A thread that has no more terms than this is done before a second launch would start."""
FEWEST_TERMS = 8


@dataclass(frozen=True)
class ThreadMapping:
    """A thread takes `lanes` neighbours along the last axis; `points` and `terms` count vectors.

    In each of `parts` blocks, a group of threads cooperates on the reduction of one point. They
    are adjacent if the last axis is reduced, and otherwise `groups` apart. In a scatter, each
    thread of a group instead owns some of the rows that are added to.
    """

    lanes: int
    points: int
    terms: int
    group_size: int
    parts: int
    in_rows: bool

    @staticmethod
    def of(kernel: Kernel, wanted: int) -> ThreadMapping:
        """Map the kernel to threads, of which `wanted` keep the device busy."""
        points, terms = kernel.size // kernel.reduced_size, kernel.reduced_size
        if kernel.accumulates:
            return ThreadMapping(
                1, points, terms, BLOCK // WARP, _owner_blocks(kernel, wanted), False
            )
        lanes, in_rows = _lanes(kernel, wanted), kernel.reduced[-1]
        width, vectors = kernel.extents[-1], ceil_div(kernel.extents[-1], lanes)
        if in_rows:
            terms = terms // width * vectors
            group_size = min(WARP, _power_of_two(vectors))
            largest, fewest_terms = BLOCK, 1
        else:
            points = points // width * vectors
            group_size = 1
            largest, fewest_terms = BLOCK // min(NARROWEST_TILE, _power_of_two(points)), 4
        while (
            group_size < largest
            and 2 * group_size * fewest_terms <= terms
            and points * group_size < wanted
        ):
            group_size *= 2
        return ThreadMapping(
            lanes, points, terms, group_size, part_count(kernel) if kernel.blocks else 1, in_rows
        )

    @property
    def groups(self) -> int:
        """The number of groups in one block."""
        return BLOCK // self.group_size

    @property
    def tiles(self) -> int:
        """The blocks that cover the parallel points once."""
        return ceil_div(self.points, self.groups)

    @property
    def blocks(self) -> int:
        return self.tiles * self.parts

    @property
    def spacing(self) -> int:
        """The distance between consecutive threads of a group."""
        return 1 if self.in_rows else self.groups


def useful_parts(kernel: Kernel, wanted: int) -> int:
    """Among how many blocks each of the kernel's reductions should be split."""
    if kernel.passes != 1 or not any(kernel.instructions(REDUCTIONS)):
        return 1
    threads = ThreadMapping.of(kernel, wanted)
    each = threads.terms // threads.group_size
    if each <= MOST_TERMS:
        return 1
    return max(1, min(wanted // (threads.tiles * BLOCK), each // FEWEST_TERMS))


def alignment(access: Access) -> int:
    """How many neighbours along the last axis are sure to start on a multiple of their number."""
    return gcd(MOST_LANES, access.offset, *access.strides[:-1]) if access.strides[-1] == 1 else 1


def _lanes(kernel: Kernel, wanted: int) -> int:
    """The longest vector that some access gains from, while that leaves threads enough."""
    moves = list(kernel.instructions(EFFECTS | {"load"}))
    useful = max(min(alignment(at), VECTOR_BYTES // dtype.itemsize) for _, dtype, _, at in moves)
    width = kernel.extents[-1]
    lanes = useful if width >= FEWEST_VECTORS * useful else gcd(useful, width)
    while lanes > 1 and 8 * kernel.size < wanted * lanes:
        lanes //= 2
    return lanes


def _owner_blocks(kernel: Kernel, wanted: int) -> int:
    """Count a scatter's blocks. Each reads all indices, so they are fewer than fill the device."""
    (_, *shift) = next(kernel.instructions({"accumulate"})).args
    if not shift:
        return 1
    low, high, step = spans_of(kernel)[shift[0]]
    places = min((high - low) // max(step, 1) + 1, kernel.reduced_size)
    tiles = ceil_div(kernel.size // kernel.reduced_size, WARP)
    return max(1, min(ceil_div(places, BLOCK // WARP), wanted // (4 * BLOCK * tiles)))


def _power_of_two(number: int) -> int:
    """Round down to a power of two."""
    return 1 << (number.bit_length() - 1)
