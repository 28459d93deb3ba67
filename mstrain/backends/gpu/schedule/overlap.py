"""Let collectives run on a second stream, beside work that does not need their results."""

from __future__ import annotations

from collections.abc import Sequence

from mstrain.compiler.kernel import Kernel
from mstrain.compiler.sharding.collectives import Collective


def with_early_collectives(kernels: Sequence[Kernel], needs: Sequence[set[int]]) -> list[Kernel]:
    """Start the collectives after the last product, the gradients' sums, as early as they can be.

    What packs their inputs moves with them, and the updates that wait for them stay at the end.
    """
    products = [n for n, kernel in enumerate(kernels) if kernel.call and not _is_collective(kernel)]
    tail = range(max(products, default=len(kernels)) + 1, len(kernels))
    late: set[int] = set()
    for index in tail:
        waits = any(_is_collective(kernels[n]) for n in needs[index] if n in tail)
        if needs[index] & late or (waits and not _is_collective(kernels[index])):
            late.add(index)
    early = {index for index in tail if _is_collective(kernels[index])} - late
    for index in reversed(tail):
        if index in early:
            early.update(n for n in needs[index] if n in tail)
    after = list(range(len(kernels)))
    for index in sorted(early):
        after[index] = max((after[n] for n in needs[index]), default=0)
    return [kernels[index] for index in sorted(range(len(kernels)), key=after.__getitem__)]


def overlapped(groups: Sequence[Sequence[Kernel]]) -> dict[int, int]:
    """For each collective that has work to run beside, the first group that must wait for it."""
    ends: dict[int, int] = {}
    for start in reversed(range(len(groups))):
        if _is_collective(collective := groups[start][0]):
            later = [n for n in range(start + 1, len(groups)) if n not in ends]
            end = next((n for n in later if _must_wait(groups[n], collective)), None)
            if end is not None and end > later[0]:
                ends[start] = end
    return ends


def _is_collective(kernel: Kernel) -> bool:
    return kernel.call is not None and isinstance(kernel.call.primitive, Collective)


def _must_wait(group: Sequence[Kernel], collective: Kernel) -> bool:
    return any(
        _is_collective(kernel)
        or collective.writes[0] in kernel.arguments
        or not set(collective.reads).isdisjoint(kernel.writes)
        for kernel in group
    )
