"""Slice a kernel along its outermost axis or K dimension, which is usually the batch."""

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
    Instruction,
    KDim,
    Kernel,
)
from mstrain.compiler.kernels.split_reduction import TwoStages, view_of_totals
from mstrain.core.dtypes import bool_, int64, widened

POSITION = Buffer(2, int64)
"""Holds the task and the iteration that a thread has reached in a chain."""


@dataclass(frozen=True)
class Slicing:
    kernel: Kernel
    """The kernel with the sliced axis first. If slices add up, only its first stage."""
    stages: TwoStages | None = None
    along_k: bool = False

    @staticmethod
    def of(kernel: Kernel, updates: Collection[Buffer]) -> Slicing | None:
        """Choose the slicing that divides most of the kernel's memory, if any is possible."""
        if kernel.call or kernel.accumulates:
            return None
        slicings = []
        if not kernel.reduced[0]:
            slicings.append(Slicing(kernel))
        elif kernel.passes == 1:
            stages = TwoStages.of(kernel, REDUCTIONS)
            slicings.append(Slicing(stages.head, stages))
        if kernel.matmul and kernel.matmul.attribute and not kernel.mask:
            stages = TwoStages.of(kernel, {"matmul"})
            slicings.append(Slicing(_k_dim_as_axis(stages.head), stages, along_k=True))
        possible = [
            slicing
            for slicing in slicings
            if all(len(steps) == 1 for steps in slicing._steps.values())
            and not any(buffer in updates for buffer in slicing.kernel.writes)
        ]
        return max(possible, key=lambda slicing: slicing.divided - slicing.repeated, default=None)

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
        return sum(total.bytes for total in self.stages.totals) if self.stages else 0

    def sliced(self, tasks: int, iterations: int) -> list[Kernel]:
        """Add outer axes for tasks and iterations. Also return kernels that combine the tasks.

        A task must run its iterations in order, and the blocks of each in order.
        """
        rest = self.extent // (tasks * iterations)
        axes = [Axis(tasks, False, 0, iterations * rest), Axis(iterations, False, 0, rest)]
        inner = zip(self.kernel.extents[1:], self.kernel.reduced[1:], strict=True)
        axes.append(Axis(rest, self.kernel.reduced[0], 0))
        axes += [Axis(extent, reduced, axis) for axis, (extent, reduced) in enumerate(inner, 1)]
        kernel = self.kernel.reshaped(axes)
        if self.along_k:
            kernel = _axis_as_k_dim(kernel, 2)
        if self.stages is None:
            return [kernel]

        def store(body: Body, value: int, view: Access, reduction: str) -> int:
            dtype = view.buffer.dtype
            view = view._replace(strides=(view.buffer.size // tasks, *view.strides[1:]))
            if iterations > 1 or not self.along_k:
                iteration = Access(None, 0, (0, 1, *[0] * (len(view.strides) - 2)))
                done = body.add(
                    "add",
                    int64,
                    body.add("index", int64, attribute=iteration),
                    body.add("part", int64),
                )
                value = _continued(body, value, view, reduction, done)
            return body.add("store", dtype, value, attribute=view)

        return self.stages.in_parts(kernel, tasks, store)

    @cached_property
    def _steps(self) -> dict[Buffer, set[int]]:
        steps = defaultdict(set)
        for *_, access in self.kernel.instructions(READS | EFFECTS):
            steps[access.buffer].add(access.strides[0])
        return steps


def with_running_totals(kernel: Kernel) -> Kernel:
    """Make the blocks of a chain's kernel carry their reductions from one to the next.

    Each block stores what follows from the totals so far, so the last one stores the result.
    """
    if any(kernel.instructions({"part"})):  # sums over the slices are carried already
        return kernel
    body = Body()

    def carried(instruction: Instruction) -> int | None:
        op, dtype, args, _ = instruction
        if op not in REDUCTIONS:
            return None
        view, part = view_of_totals(kernel, kernel.reduced, dtype), body.add("part", int64)
        total = _continued(body, body.add(op, widened(dtype), *args), view, op, part)
        body.add("store", widened(dtype), total, attribute=view)
        return body.cast(total, dtype)

    body.extend(kernel.body, carried)
    return replace(kernel, body=tuple(body.instructions))


def _continued(body: Body, value: int, view: Access, reduction: str, done: int) -> int:
    """Combine the value with the total at `view`, unless `done` is 0 and there is none yet."""
    dtype = view.buffer.dtype
    goes_on = body.add("less", bool_, body.constant(0, int64), done)
    total = body.add(COMBINING[reduction], dtype, body.add("load", dtype, attribute=view), value)
    return body.add("where", dtype, goes_on, total, value)


def one_slice(kernel: Kernel) -> tuple[Kernel, dict[Buffer, tuple[int, ...]]]:
    """Return the kernel for one task and iteration, and each buffer's strides along those two."""
    steps = {at.buffer: at.strides[:2] for *_, at in kernel.instructions(READS | EFFECTS)}
    body, still = Body(), (0,) * len(kernel.extents)

    def from_position(each: Instruction) -> int | None:
        if each.op != "index" or not any(each.attribute.strides[:2]):
            return None
        value = body.add("index", each.dtype, attribute=each.attribute)
        for axis, stride in enumerate(each.attribute.strides[:2]):
            counter = body.add("load", int64, attribute=Access(POSITION, axis, still))
            moved = body.add("mul", int64, counter, body.constant(stride, int64))
            value = body.add("add", each.dtype, value, body.cast(moved, each.dtype))
        return value

    body.extend(kernel.body, from_position)
    inner = list(enumerate(zip(kernel.extents, kernel.reduced, strict=True)))[2:]
    kernel = replace(kernel, body=tuple(body.instructions), blocks=kernel.blocks[2:])
    return kernel.reshaped([Axis(n, reduced, axis) for axis, (n, reduced) in inner]), steps


def _k_dim_as_axis(kernel: Kernel) -> Kernel:
    """Make the matmul's outermost K dimension the kernel's axis 0. Totals have no stride there."""
    assert kernel.matmul is not None
    k_dims = list(kernel.matmul.attribute)
    outermost = max(k_dims, key=lambda dim: abs(dim.left) + abs(dim.right))
    k_dims.remove(outermost)
    axes = [Axis(n, False, axis) for axis, n in enumerate(kernel.extents)]
    kernel = kernel.reshaped([Axis(outermost.extent, False, None), *axes])
    body = list(kernel.with_k_dims(tuple(k_dims)).body)
    for index, step in zip(_factors(kernel), outermost[1:], strict=True):
        access = body[index].attribute
        moving = access._replace(strides=(step, *access.strides[1:]))
        body[index] = body[index]._replace(attribute=moving)
    return replace(kernel, body=tuple(body))


def _axis_as_k_dim(kernel: Kernel, axis: int) -> Kernel:
    assert kernel.matmul is not None
    left, right = (kernel.body[index].attribute.strides[axis] for index in _factors(kernel))
    k_dims = (KDim(kernel.extents[axis], left, right), *kernel.matmul.attribute)
    others = [Axis(n, False, each) for each, n in enumerate(kernel.extents) if each != axis]
    return kernel.with_k_dims(k_dims).reshaped(others)


def _factors(kernel: Kernel) -> tuple[int, ...]:
    assert kernel.matmul is not None
    return kernel.matmul.args[:2]
