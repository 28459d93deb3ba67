"""Run several kernels over one slice of the batch before the next, while it is in the cache.

What passes only between a chain's kernels then needs room for one slice a thread, and threads
meet once a chain instead of once a kernel. A sum over the batch, such as a weight's gradient,
grows turn by turn within each task, and is finished after the chain.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from mstrain.backends.cpu.machine import Machine
from mstrain.backends.cpu.schedule.blocking import TASKS_PER_THREAD
from mstrain.backends.cpu.schedule.kernel_slicing import Cut
from mstrain.compiler.kernel import Buffer, Kernel
from mstrain.compiler.kernels.fusion import dependencies
from mstrain.core.dtypes import float32
from mstrain.core.shapes import ceil_div

# A rough model of a core, in cycles. It only has to rank choices.
NEAR = 1 / 32
"""For each byte from the core's own cache..."""
FAR = 1 / 8
"""...from the cache that cores share..."""
FARTHEST = 1 / 4
"""...and from memory."""
SHARED_CACHE = 8
"""How many times larger a core's share of that cache is than its own."""
UNHIDDEN = 0.5
"""Of the time that a chain would wait for other data, if its products did not fetch ahead."""
CALL = 200
MEETING = 8000
RESULTS_PER_THREAD = 8192
"""A product with fewer results than this for each thread is better shared out along its depth."""
MOST_SLICES = 4096


class Member(NamedTuple):
    """A kernel, or the half of one that comes before or after its totals."""

    kernel: Kernel
    cut: Cut | None
    whole: Kernel
    """What it stems from."""
    is_tail: bool = False
    """A tail stands right after its head."""


class Split(NamedTuple):
    tasks: int
    turns: int


@dataclass(frozen=True)
class Chainer:
    machine: Machine
    threads: int

    def chained(self, kernels: Sequence[Kernel], updates: Collection[Buffer]) -> list[Kernel]:
        """The same work, each kernel after those it needs, and those of a chain side by side."""
        members = list(self._members(kernels, updates))
        needs = dependencies([member.kernel for member in members])
        phases, links = _phases(members, needs)
        done: list[tuple[int, int, Kernel]] = []
        for group in _groups(phases, links):
            cuts = [cut for place in group if (cut := members[place].cut)]
            split, chain = self._split(cuts) if len(cuts) > 1 else None, object()
            for place in group:
                member = members[place]
                if member.is_tail:
                    continue  # comes with its head
                if member.cut is None:
                    head, tail = member.whole, []
                elif split:
                    head, *tail = member.cut.sliced(*split)
                    head = replace(head, chain=chain)
                else:
                    head, *tail = self._unchained(
                        member, _tail_waits(place, members, needs, phases)
                    )
                done.append((phases[place], group[0], head))
                done += [(phases[place + 1], place + 1, kernel) for kernel in tail]
        return [kernel for *_, kernel in sorted(done, key=lambda entry: entry[:2])]

    def _members(self, kernels: Sequence[Kernel], updates: Collection[Buffer]) -> Iterator[Member]:
        for kernel in kernels:
            cut = Cut.of(kernel, updates)
            if cut is None or cut.extent == 1 or cut.repeated * max(self.threads, 2) > cut.divided:
                yield Member(kernel, None, kernel)
                continue
            yield Member(cut.kernel, cut, kernel)
            if cut.halves:
                yield Member(cut.halves.tail, None, kernel, is_tail=True)

    def _unchained(self, member: Member, tail_waits: bool) -> list[Kernel]:
        """A member that could be cut but joins no chain, followed by what finishes its totals."""
        cut = member.cut
        assert cut is not None
        if (parts := self._parts(cut)) > 1:
            head, *tail = cut.sliced(parts, 1)
            return [head.coalesced(), *tail]
        return [cut.halves.head, cut.halves.tail] if cut.halves and tail_waits else [member.whole]

    def _parts(self, cut: Cut) -> int:
        """Into how many parts a lone product's depth is cut, to give all threads a share."""
        if not cut.in_depth or self._cycles(cut.kernel) < 2 * MEETING:
            return 1
        most = self.threads * RESULTS_PER_THREAD * cut.extent // cut.kernel.size
        most = min(most * TASKS_PER_THREAD // 2, self.threads * TASKS_PER_THREAD)
        return max(_divisors(cut.extent, most), default=1) if self.threads > 1 else 1

    def _split(self, cuts: Sequence[Cut]) -> Split | None:
        """The fastest way to run the kernels as a chain, unless they are faster apart."""
        uses = Counter(buffer for cut in cuts for buffer in cut.own)
        passed = [cut.kernel.bytes_of(each for each in cut.own if uses[each] > 1) for cut in cuts]
        work = [self._cycles(cut.kernel) for cut in cuts]
        repeated, summed = sum(cut.repeated for cut in cuts), sum(cut.summed for cut in cuts)

        def moving(slices: int) -> list[float]:
            """The cycles in which each kernel gets and leaves its data, over all slices."""
            return [
                size * self._rate(cut.divided / slices + cut.repeated)
                + slices * (cut.repeated * self._rate(cut.divided / slices + repeated) + CALL)
                for cut, size in zip(cuts, passed, strict=True)
            ]

        def cycles(split: Split, total: float) -> float:
            shared = split.tasks > 1 and self.threads > 1
            rounds = ceil_div(split.tasks, self.threads) + (0.1 if shared else 0)
            finishing = 2 * summed * split.tasks * FAR / self.threads
            return total * rounds / split.tasks + finishing + MEETING * shared

        others = [
            (cut.divided - size) * self._rate(cut.divided / self.threads)
            for cut, size in zip(cuts, passed, strict=True)
        ]
        waiting = sum(others) * (UNHIDDEN if any(cut.kernel.product for cut in cuts) else 1)
        options = {}
        for slices in _divisors(gcd(*(cut.extent for cut in cuts)), MOST_SLICES)[1:]:
            total = sum(work) + sum(moving(slices)) + waiting
            for tasks in {*_divisors(slices, 4 * TASKS_PER_THREAD * self.threads), slices}:
                split = Split(tasks, slices // tasks)
                options[split] = cycles(split, total)
        apart = sum(
            min(total, total / self.threads + MEETING)
            for total in map(sum, zip(work, moving(self.threads), others, strict=True))
        )
        best = min(options, key=options.__getitem__, default=None)
        return best if best and options[best] < apart else None

    def _rate(self, working_set: float) -> float:
        fills = working_set / self.machine.l2_bytes
        return float(np.interp(fills, (0.25, 1.25, 2, SHARED_CACHE), (NEAR, FAR, FAR, FARTHEST)))

    def _cycles(self, kernel: Kernel) -> float:
        depth = prod(each.extent for each in kernel.product.attribute) if kernel.product else 0
        return kernel.size * (depth + kernel.cost) / self.machine.lanes(float32) / 2


def _phases(
    members: Sequence[Member], needs: Sequence[set[int]]
) -> tuple[list[int], list[tuple[int, int]]]:
    """Number the members so that threads must meet only between numbers.

    Also returns the pairs of which the second needs only its own slice from the first.
    """
    writers = defaultdict(list)
    for place, member in enumerate(members):
        for buffer in member.kernel.writes:
            writers[buffer].append(place)
    phases = [0] * len(members)
    followers: list[list[tuple[int, bool]]] = [[] for _ in members]
    for place, (kernel, cut, *_) in enumerate(members):
        linked = dict.fromkeys(needs[place], True)
        for buffer in kernel.arguments:
            for earlier in (writer for writer in writers[buffer] if writer < place):
                source = members[earlier].cut
                is_own = bool(cut and source and buffer in cut.own and buffer in source.own)
                linked[earlier] = linked.get(earlier, True) and is_own
        for earlier, is_link in linked.items():
            phases[place] = max(phases[place], phases[earlier] + (not is_link))
            followers[earlier].append((place, is_link))
    # What makes more than it takes from its phase, such as padding, waits until it is needed.
    for place in reversed(range(len(members))):
        kernel, phase = members[place].kernel, phases[place]
        fresh = (b for b in kernel.reads if any(phases[n] == phase for n in writers[b]))
        if followers[place] and kernel.bytes_of(kernel.writes) >= kernel.bytes_of(fresh):
            phases[place] = min(phases[later] - (not link) for later, link in followers[place])
    return phases, [
        (n, later) for n, pairs in enumerate(followers) for later, link in pairs if link
    ]


def _tail_waits(
    head: int, members: Sequence[Member], needs: Sequence[set[int]], phases: Sequence[int]
) -> bool:
    """Whether the member has a tail that needs something which is not ready when it runs."""
    tail = head + 1
    has_tail = tail < len(members) and members[tail].is_tail
    return has_tail and any(phases[other] >= phases[head] for other in needs[tail] - {head})


def _groups(phases: Sequence[int], links: Sequence[tuple[int, int]]) -> list[list[int]]:
    """The members that links connect within a phase."""
    groups = [[place] for place in range(len(phases))]
    for first, second in links:
        small, large = sorted((groups[first], groups[second]), key=len)
        if phases[first] == phases[second] and small is not large:
            large += small
            for place in small:
                groups[place] = large
    return [sorted(group) for group in {id(group): group for group in groups}.values()]


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]
