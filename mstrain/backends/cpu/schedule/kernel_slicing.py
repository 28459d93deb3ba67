"""Cut a kernel into slices along its outermost axis or its product's: the batch, as a rule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from mstrain.compiler.kernel import (
    COMBINING,
    EFFECTS,
    READS,
    REDUCTIONS,
    Access,
    Axis,
    Body,
    Buffer,
    Depth,
    Instruction,
    Kernel,
)
from mstrain.compiler.kernels.split_reduction import Halves, home_of_totals
from mstrain.core.dtypes import bool_, int64, widened

POSITION = Buffer(2, int64)
"""Holds the task and the turn that a thread has reached in a chain."""


@dataclass(frozen=True)
class Cut:
    kernel: Kernel
    """With the axis that is cut as axis 0. Where slices add up, only as far as the totals."""
    halves: Halves | None = None
    in_depth: bool = False

    @staticmethod
    def of(kernel: Kernel, updates: Collection[Buffer]) -> Cut | None:
        """The cut that divides most of the kernel's memory, if any is possible."""
        if kernel.call or kernel.accumulates:
            return None
        cuts = []
        if not kernel.reduced[0]:
            cuts.append(Cut(kernel))
        elif kernel.passes == 1:
            halves = Halves.of(kernel, REDUCTIONS)
            cuts.append(Cut(halves.head, halves))
        if kernel.product and kernel.product.attribute:
            halves = Halves.of(kernel, {"product"})
            cuts.append(Cut(_depth_as_axis(halves.head), halves, in_depth=True))
        possible = [
            cut
            for cut in cuts
            if all(len(steps) == 1 for steps in cut._steps.values())
            and not any(buffer in updates for buffer in cut.kernel.writes)
        ]
        return max(possible, key=lambda cut: cut.divided - cut.repeated, default=None)

    @property
    def extent(self) -> int:
        return self.kernel.extents[0]

    @cached_property
    def own(self) -> set[Buffer]:
        """The buffers of which slice i of n touches just part i of n.

        No access leaves its buffer, so one whose steps span it stays within a step.
        """
        kernel = self.kernel
        wandering = {
            access.buffer
            for op, _, args, access in kernel.instructions(READS | EFFECTS)
            if op != "store" and args and kernel.varies[args[0]] & 1
        }
        spanning = (b for b, (step,) in self._steps.items() if step * self.extent == b.size)
        return set(spanning) - wandering

    @cached_property
    def divided(self) -> int:
        """The bytes that the slices share out."""
        return self.kernel.bytes_of(b for b, steps in self._steps.items() if any(steps))

    @cached_property
    def repeated(self) -> int:
        """The bytes that every slice moves: weights, and totals in and out."""
        whole = (buffer for buffer, steps in self._steps.items() if not any(steps))
        return self.kernel.bytes_of(whole) + self.summed

    @property
    def summed(self) -> int:
        return sum(total.bytes for total in self.halves.totals) if self.halves else 0

    def sliced(self, tasks: int, turns: int) -> list[Kernel]:
        """The kernel with these two new outer axes, and any that add up what the tasks leave.

        A task must take its turns in order, and run the blocks of each in order.
        """
        rest = self.extent // (tasks * turns)
        axes = [Axis(tasks, False, 0, turns * rest), Axis(turns, False, 0, rest)]
        inner = zip(self.kernel.extents[1:], self.kernel.reduced[1:], strict=True)
        axes.append(Axis(rest, self.kernel.reduced[0], 0))
        axes += [Axis(extent, reduced, axis) for axis, (extent, reduced) in enumerate(inner, 1)]
        kernel = self.kernel.reshaped(axes)
        if self.in_depth:
            kernel = _axis_as_depth(kernel, 2)
        if self.halves is None:
            return [kernel]

        def store(body: Body, value: int, home: Access, reduction: str) -> int:
            dtype = home.buffer.dtype
            home = home._replace(strides=(home.buffer.size // tasks, *home.strides[1:]))
            if turns > 1 or not self.in_depth:
                turn = Access(None, 0, (0, 1, *[0] * (len(home.strides) - 2)))
                done = body.add(
                    "add", int64, body.add("index", int64, attribute=turn), body.add("part", int64)
                )
                value = _continued(body, value, home, reduction, done)
            return body.add("store", dtype, value, attribute=home)

        return self.halves.in_parts(kernel, tasks, store)

    @cached_property
    def _steps(self) -> dict[Buffer, set[int]]:
        steps = defaultdict(set)
        for *_, access in self.kernel.instructions(READS | EFFECTS):
            steps[access.buffer].add(access.strides[0])
        return steps


def with_running_totals(kernel: Kernel) -> Kernel:
    """A chain's kernel whose blocks share its reductions, made to carry those from one to the next.

    Each block then stores what follows from the totals so far, and the last one has them whole.
    """
    if any(kernel.instructions({"part"})):  # sums over the slices are carried already
        return kernel
    body = Body()

    def carried(instruction: Instruction) -> int | None:
        op, dtype, args, _ = instruction
        if op not in REDUCTIONS:
            return None
        home, part = home_of_totals(kernel, kernel.reduced, dtype), body.add("part", int64)
        total = _continued(body, body.add(op, widened(dtype), *args), home, op, part)
        body.add("store", widened(dtype), total, attribute=home)
        return body.cast(total, dtype)

    body.extend(kernel.body, carried)
    return replace(kernel, body=tuple(body.instructions))


def _continued(body: Body, value: int, home: Access, reduction: str, done: int) -> int:
    """The value, combined with the total at `home` if the count `done` says that there is one."""
    dtype = home.buffer.dtype
    goes_on = body.add("less", bool_, body.constant(0, int64), done)
    total = body.add(COMBINING[reduction], dtype, body.add("load", dtype, attribute=home), value)
    return body.add("where", dtype, goes_on, total, value)


def one_slice(kernel: Kernel) -> tuple[Kernel, dict[Buffer, tuple[int, ...]]]:
    """What a chain's kernel does at one task and turn, and each buffer's strides along those."""
    steps = {at.buffer: at.strides[:2] for *_, at in kernel.instructions(READS | EFFECTS)}
    body, still = Body(), (0,) * len(kernel.extents)

    def from_position(index: Instruction) -> int | None:
        if index.op != "index" or not any(index.attribute.strides[:2]):
            return None
        value = body.add("index", index.dtype, attribute=index.attribute)
        for axis, stride in enumerate(index.attribute.strides[:2]):
            counter = body.add("load", int64, attribute=Access(POSITION, axis, still))
            moved = body.add("mul", int64, counter, body.constant(stride, int64))
            value = body.add("add", index.dtype, value, body.cast(moved, index.dtype))
        return value

    body.extend(kernel.body, from_position)
    inner = list(enumerate(zip(kernel.extents, kernel.reduced, strict=True)))[2:]
    kernel = replace(kernel, body=tuple(body.instructions), blocks=kernel.blocks[2:])
    return kernel.reshaped([Axis(n, reduced, axis) for axis, (n, reduced) in inner]), steps


def _depth_as_axis(kernel: Kernel) -> Kernel:
    """Make the product's outermost depth the kernel's axis 0. The totals stand still along it."""
    assert kernel.product is not None
    depths = list(kernel.product.attribute)
    outermost = max(depths, key=lambda depth: abs(depth.left) + abs(depth.right))
    depths.remove(outermost)
    axes = [Axis(n, False, axis) for axis, n in enumerate(kernel.extents)]
    kernel = kernel.reshaped([Axis(outermost.extent, False, None), *axes])
    body = list(kernel.with_depths(tuple(depths)).body)
    for place, step in zip(_factors(kernel), outermost[1:], strict=True):
        access = body[place].attribute
        moving = access._replace(strides=(step, *access.strides[1:]))
        body[place] = body[place]._replace(attribute=moving)
    return replace(kernel, body=tuple(body))


def _axis_as_depth(kernel: Kernel, axis: int) -> Kernel:
    assert kernel.product is not None
    left, right = (kernel.body[place].attribute.strides[axis] for place in _factors(kernel))
    depths = (Depth(kernel.extents[axis], left, right), *kernel.product.attribute)
    others = [Axis(n, False, each) for each, n in enumerate(kernel.extents) if each != axis]
    return kernel.with_depths(depths).reshaped(others)


def _factors(kernel: Kernel) -> tuple[int, ...]:
    assert kernel.product is not None
    return kernel.product.args
