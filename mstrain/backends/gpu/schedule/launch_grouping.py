"""Gather a plan's small kernels into few launches.

A small kernel waits until something needs its result, and then starts together with all that are
needed as early. What nothing needs, such as the parameters' updates, meets at the end.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from mstrain.backends.gpu.rewrites.copies import without_copies
from mstrain.backends.gpu.schedule.overlap import with_early_collectives
from mstrain.compiler.kernel import Buffer, Kernel
from mstrain.compiler.kernels.fusion import dependencies
from mstrain.compiler.plan import Plan

LARGEST_SMALL = 1 << 20
"""In elements. A larger kernel fills the device alone, and waiting would tie up its memory."""
MOST_ARGUMENTS = 500
"""A launch's parameters take at most 4096 bytes."""


def grouped(plan: Plan) -> list[list[Kernel]]:
    """Groups in running order. No kernel of a group depends on another, and a call stands alone."""
    kernels = without_copies(plan)
    kernels = with_early_collectives(kernels, _hazards(kernels))
    needs = _hazards(kernels)
    waiting = {index for index, kernel in enumerate(kernels) if _is_small(kernel)}
    groups: list[list[Kernel]] = []

    def release(wanted: Iterable[int]) -> None:
        for level in _levels(wanted, needs, waiting):
            waiting.difference_update(level)
            groups.extend(_within_limit([kernels[index] for index in level]))

    # What comes from variables alone, such as weights in half precision, can all be done first.
    variables = {placed.buffer for placed in plan.variables.values()}
    release(
        index
        for index in sorted(waiting)
        if not needs[index] and kernels[index].reads and variables.issuperset(kernels[index].reads)
    )
    for index, kernel in enumerate(kernels):
        if not _is_small(kernel):
            release(needs[index])
            groups.append([kernel])
    release(sorted(waiting))
    return groups


def _is_small(kernel: Kernel) -> bool:
    sizes = (kernel.size, *(buffer.size for buffer in kernel.arguments))
    return not kernel.call and max(sizes) <= LARGEST_SMALL


def _hazards(kernels: Sequence[Kernel]) -> list[set[int]]:
    """For each kernel, the earlier ones that write what it uses or read what it overwrites."""
    needs = dependencies(kernels)
    readers: defaultdict[Buffer, set[int]] = defaultdict(set)
    for index, kernel in enumerate(kernels):
        for buffer in kernel.writes:
            needs[index] |= readers[buffer]
        for buffer in kernel.reads:
            readers[buffer].add(index)
    return needs


def _levels(wanted: Iterable[int], needs: Sequence[set[int]], waiting: set[int]) -> list[list[int]]:
    """Arrange the wanted kernels that still wait, and all they need, as late as possible."""
    heights = dict.fromkeys(waiting.intersection(wanted), 0)
    levels: defaultdict[int, list[int]] = defaultdict(list)
    for index in range(max(heights, default=-1), -1, -1):
        if index in heights:
            levels[heights[index]].insert(0, index)
            for earlier in needs[index] & waiting:
                heights[earlier] = max(heights.get(earlier, 0), heights[index] + 1)
    return [levels[height] for height in sorted(levels, reverse=True)]


def _within_limit(kernels: Sequence[Kernel]) -> Iterator[list[Kernel]]:
    group: list[Kernel] = []
    arguments = 0
    for kernel in kernels:
        if group and arguments + len(kernel.arguments) > MOST_ARGUMENTS:
            yield group
            group, arguments = [], 0
        group.append(kernel)
        arguments += len(kernel.arguments)
    yield group
