"""Fuse kernels with the same iteration space, so that values pass between them in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

from mstrain.compiler.kernel import READS, Axis, Body, Buffer, Instruction, Kernel

LARGEST_BODY = 256
LONGEST_ROW = 16384
"""Several passes are fused only over what stays in the cache: a row of this many elements..."""
LONGEST_COLUMN = 256
"""...or this many, where they do not lie side by side."""
SIBLINGS_TRIED = 4
LARGE_RESULT = 1 << 22


def fuse(kernels: Sequence[Kernel], results: Collection[Buffer]) -> list[Kernel]:
    """Fused kernels, each after those it needs. Only `results` outlive the plan.

    Kernels are visited by their depth in the graph. Each may join the last group that it depends
    on, or a later one that reads what it reads; neither can close a cycle.
    """
    needs = dependencies(kernels)
    depths: list[float] = []
    for earlier in needs:
        depths.append(1 + max((depths[index] for index in earlier), default=0))
    for product, followers in _late_products(kernels, needs):
        depths[product] = min(depths[index] for index in followers) - 0.5
    groups: list[Kernel] = []
    group_of: dict[int, int] = {}
    readers: defaultdict[Buffer, list[int]] = defaultdict(list)
    for index in sorted(range(len(kernels)), key=depths.__getitem__):
        kernel = kernels[index]
        last = max((group_of[earlier] for earlier in needs[index]), default=-1)
        large = [buffer for buffer in kernel.reads if 2 * buffer.size > kernel.size]
        siblings = {group for buffer in large for group in readers[buffer][-SIBLINGS_TRIED:]}
        for group in sorted(each for each in {last, *siblings} if each >= max(last, 0)):
            if joined := join(groups[group], kernel):
                groups[group] = joined
                break
        else:
            group = len(groups)
            groups.append(kernel)
        group_of[index] = group
        for buffer in large:
            readers[buffer].append(group)
    return _without_unread(groups, results)


def _late_products(
    kernels: Sequence[Kernel], needs: Sequence[set[int]]
) -> Iterator[tuple[int, list[int]]]:
    """Yield each product that had better wait for its readers, with those.

    It is larger than its factors, as a tied embedding's gradient is,
    and they could be its epilogue.
    """
    followers = defaultdict(list)
    for index, earlier in enumerate(needs):
        for each in earlier:
            followers[each].append(index)
    for index, readers in followers.items():
        kernel = kernels[index]
        if (
            kernel.matmul
            and all(kernels[reader].size == kernel.size for reader in readers)
            and kernel.bytes_of(kernel.writes) > max(kernel.bytes_of(kernel.reads), LARGE_RESULT)
        ):
            yield index, readers


def _without_unread(kernels: Sequence[Kernel], results: Collection[Buffer]) -> list[Kernel]:
    wanted, kept = set(results), []
    for kernel in reversed(kernels):
        kernel = kernel.pruned(lambda effect: effect.attribute.buffer in wanted)
        if kernel.body:
            kept.append(kernel.coalesced())
            wanted.update(kernel.reads)
    return kept[::-1]


def dependencies(kernels: Sequence[Kernel]) -> list[set[int]]:
    """For each kernel, the earlier ones that write what it reads or also writes."""
    writers: defaultdict[Buffer, list[int]] = defaultdict(list)
    needs = []
    for index, kernel in enumerate(kernels):
        needs.append({writer for buffer in kernel.arguments for writer in writers[buffer][-1:]})
        for buffer in kernel.writes:
            writers[buffer].append(index)
    return needs


def join(first: Kernel, second: Kernel) -> Kernel | None:
    """Fuse two kernels, if that is possible and saves reading memory."""
    if (
        second.matmul
        or first.call
        or second.call
        or first.accumulates
        or second.accumulates
        or len(first.body) + len(second.body) > LARGEST_BODY
        or not set(first.writes).isdisjoint(second.writes)
        or (first.matmul and first.size < second.size)
        or len(list(second.instructions({"store"}))) > len(second.writes)  # better done late
        or not (aligned := _aligned(first, second))
    ):
        return None
    kernel, added = aligned
    body = Body(kernel.body)
    values = {(at.attribute, at.args[1:]): at.args[0] for at in kernel.instructions({"store"})}
    values |= {(at.attribute, at.args): n for n, at in enumerate(kernel.body) if at.op == "load"}
    shared = []

    def known_value(instruction: Instruction) -> int | None:
        value = values.get((instruction.attribute, instruction.args))
        if instruction.op != "load" or value is None:
            return None
        shared.append(value)
        return value

    body.extend(added.body, known_value)
    joined = replace(
        kernel,
        body=tuple(body.instructions),
        nodes=first.nodes + second.nodes,
        program_index=min(first.program_index, second.program_index),
    ).coalesced()
    if (
        not shared
        or any(read.attribute.buffer in first.writes for read in joined.instructions(READS))
        or (joined.passes > 1 and not _can_repeat(joined))
        or (first.matmul and joined.extents[-1] != first.extents[-1])
    ):
        return None
    return joined


def _can_repeat(kernel: Kernel) -> bool:
    if kernel.matmul:
        return False
    in_rows = list(kernel.reduced) == sorted(kernel.reduced)
    return kernel.reduced_size <= (LONGEST_ROW if in_rows else LONGEST_COLUMN)


def _aligned(first: Kernel, second: Kernel) -> tuple[Kernel, Kernel] | None:
    """Reshape both kernels to one space. The smaller may span only the other's parallel axes."""
    large, small = (first, second) if first.size >= second.size else (second, first)
    whole = large.size == small.size
    if not whole and (any(small.reduced) or small.size * large.reduced_size != large.size):
        return None
    shared = [axis for axis, reduced in enumerate(large.reduced) if whole or not reduced]
    large_steps = dict(zip(shared, _steps([large.extents[axis] for axis in shared]), strict=True))
    small_steps = _steps(small.extents)
    cuts = sorted({1, small.size, *large_steps.values(), *small_steps}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(cuts)):
        return None
    large_axes, small_axes = [], []
    for axis, (extent, reduced) in enumerate(zip(large.extents, large.reduced, strict=True)):
        if axis not in large_steps:
            large_axes.append(Axis(extent, True, axis))
            small_axes.append(Axis(extent, True, None))
            continue
        step = large_steps[axis]
        for outer, inner in pairwise(cut for cut in cuts if step <= cut <= step * extent):
            source = next(each for each, own in enumerate(small_steps) if own <= inner)
            if any(large.reduced) and any(small.reduced) and reduced != small.reduced[source]:
                return None
            either = reduced or small.reduced[source]
            large_axes.append(Axis(outer // inner, either, axis, inner // step))
            small_axes.append(Axis(outer // inner, either, source, inner // small_steps[source]))
    pair = large.reshaped(large_axes), small.reshaped(small_axes)
    return pair if large is first else (pair[1], pair[0])


def _steps(extents: Sequence[int]) -> list[int]:
    """How many points one step along each axis skips."""
    return list(accumulate(reversed(extents), mul, initial=1))[-2::-1]
