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
NARROWEST_TILE = 8
"""So many threads side by side fill a memory sector with floats, or a cache line with vectors."""
MOST_TERMS = 32
"""A thread that has no more terms than this is done before a second launch would start."""
FEWEST_TERMS = 8


@dataclass(frozen=True)
class Threads:
    """A thread takes `lanes` neighbours along the last axis; `kept` and `terms` count such vectors.

    A team of threads in each of `parts` blocks shares the terms of one kept point. A team's threads
    are neighbours if the last axis is reduced, and otherwise as far apart as the block has teams.
    In a scatter each thread of a team instead owns some of the places that are added to.
    """

    lanes: int
    kept: int
    terms: int
    team: int
    parts: int
    in_rows: bool

    @staticmethod
    def of(kernel: Kernel, wanted: int) -> Threads:
        """`wanted` threads keep the device busy."""
        kept, terms = kernel.size // kernel.reduced_size, kernel.reduced_size
        if kernel.accumulates:
            return Threads(1, kept, terms, BLOCK // WARP, _owner_blocks(kernel, wanted), False)
        lanes, in_rows = _lanes(kernel, wanted), kernel.reduced[-1]
        if in_rows:
            terms //= lanes
            team = min(WARP, _power_of_two(kernel.extents[-1] // lanes))
            largest, fewest_terms = BLOCK, 1
        else:
            kept //= lanes
            team = 1
            largest, fewest_terms = BLOCK // min(NARROWEST_TILE, _power_of_two(kept)), 4
        while team < largest and 2 * team * fewest_terms <= terms and kept * team < wanted:
            team *= 2
        return Threads(
            lanes, kept, terms, team, part_count(kernel) if kernel.blocks else 1, in_rows
        )

    @property
    def teams(self) -> int:
        """In one block."""
        return BLOCK // self.team

    @property
    def tiles(self) -> int:
        """The blocks that cover the kept points once."""
        return ceil_div(self.kept, self.teams)

    @property
    def blocks(self) -> int:
        return self.tiles * self.parts

    @property
    def spacing(self) -> int:
        """From one thread of a team to the next."""
        return 1 if self.in_rows else self.teams


def useful_parts(kernel: Kernel, wanted: int) -> int:
    """Among how many blocks each of the kernel's reductions should be split."""
    if kernel.passes != 1 or not any(kernel.instructions(REDUCTIONS)):
        return 1
    threads = Threads.of(kernel, wanted)
    each = threads.terms // threads.team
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
    lanes = gcd(useful, kernel.extents[-1])
    while lanes > 1 and 8 * kernel.size < wanted * lanes:
        lanes //= 2
    return lanes


def _owner_blocks(kernel: Kernel, wanted: int) -> int:
    """Every owner reads all the indices, so there are fewer of them than would fill the device."""
    (_, *shift) = next(kernel.instructions({"accumulate"})).args
    if not shift:
        return 1
    low, high, step = spans_of(kernel)[shift[0]]
    places = min((high - low) // max(step, 1) + 1, kernel.reduced_size)
    tiles = ceil_div(kernel.size // kernel.reduced_size, WARP)
    return max(1, min(ceil_div(places, BLOCK // WARP), wanted // (4 * BLOCK * tiles)))


def _power_of_two(number: int) -> int:
    """The largest that is no larger."""
    return 1 << (number.bit_length() - 1)
