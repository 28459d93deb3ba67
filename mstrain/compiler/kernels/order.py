"""Put kernels in running order, such that variables can be updated in place."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from mstrain.compiler.kernel import EFFECTS, READS, Buffer, Kernel
from mstrain.compiler.kernels.fusion import dependencies


def in_units(kernels: Iterable[Kernel]) -> list[list[Kernel]]:
    """What runs as one: each chain, and each kernel that is in none."""
    return [list(unit) for _, unit in groupby(kernels, lambda kernel: kernel.chain or object())]


def in_running_order(kernels: Sequence[Kernel], updates: Mapping[Buffer, Buffer]) -> list[Kernel]:
    """Kernels follow the traced program, except that one which only frees memory runs early.

    `updates` maps the buffer of each variable's new value to that of its old one. The kernel that
    computes the new value waits for all readers of the old and then overwrites it. Where it
    cannot, the new value is copied over at the end.
    """
    units = in_units(kernels)
    unit_of = [place for place, unit in enumerate(units) for _ in unit]
    needs: list[set[int]] = [set() for _ in units]
    readers: defaultdict[Buffer, set[int]] = defaultdict(set)
    for kernel, place, earlier in zip(kernels, unit_of, dependencies(kernels), strict=True):
        needs[place] |= {unit_of[each] for each in earlier} - {place}
        for buffer in kernel.reads:
            readers[buffer].add(place)
    in_place = {
        new: place
        for kernel, place in zip(kernels, unit_of, strict=True)
        for new in kernel.writes
        if new in updates and _can_overwrite(kernel, updates[new], new)
    }
    ranks = _ranks(units, needs)
    while True:
        waits = [set(earlier) for earlier in needs]
        for new, place in in_place.items():
            waits[place] |= readers[updates[new]] - {place}
        order = _sorted(waits, ranks)
        if len(order) == len(units):
            break
        done = set(order)
        for new, place in list(in_place.items()):
            if needs[place] <= done and not readers[updates[new]] - {place} <= done:
                del in_place[new]
    renamed = {new: updates[new] for new in in_place}
    copies = [Kernel.copy(*pair) for pair in updates.items() if pair[0] not in in_place]
    ordered = [kernel.with_buffers(renamed) for place in order for kernel in units[place]]
    return ordered + [copy for copy in copies if copy.size]


def _ranks(units: Sequence[Sequence[Kernel]], needs: Sequence[set[int]]) -> list[int]:
    """A unit is due when the program reaches its oldest part, or anything that needs it."""
    ranks = [min(kernel.age for kernel in unit) for unit in units]
    for place in reversed(range(len(units))):
        for earlier in needs[place]:
            ranks[earlier] = min(ranks[earlier], ranks[place])
    needed = set().union(*needs)
    return [rank if place in needed else -1 for place, rank in enumerate(ranks)]


def _sorted(waits: Sequence[set[int]], ranks: Sequence[int]) -> list[int]:
    """As many units as can run, each time the one of lowest rank among those that are ready."""
    followers = defaultdict(list)
    for place, earlier in enumerate(waits):
        for each in earlier:
            followers[each].append(place)
    missing = [len(earlier) for earlier in waits]
    ready = sorted((ranks[place], place) for place, count in enumerate(missing) if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for follower in followers[order[-1]]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, (ranks[follower], follower))
    return order


def _can_overwrite(kernel: Kernel, old: Buffer, new: Buffer) -> bool:
    """Whether each point reads only the element of `old` that it writes to `new`."""
    (store,) = (each for each in kernel.instructions(EFFECTS) if each.attribute.buffer is new)
    return all(
        (read.op, read.args, read.attribute) == ("load", (), store.attribute._replace(buffer=old))
        for read in kernel.instructions(READS)
        if read.attribute.buffer is old
    )
