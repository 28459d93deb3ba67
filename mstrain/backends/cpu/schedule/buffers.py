"""Where each of a plan's buffers lies while it runs on the CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod

from mstrain.backends.cpu.codegen.emit import scratch_bytes
from mstrain.backends.cpu.schedule.kernel_slicing import POSITION, one_slice
from mstrain.backends.cpu.target import CpuTarget
from mstrain.compiler.kernel import Buffer, Kernel
from mstrain.compiler.kernels.arena import Arena
from mstrain.compiler.kernels.loops import LoopKernel
from mstrain.compiler.kernels.order import in_units
from mstrain.compiler.plan import Plan
from mstrain.core.dtypes import int64, uint8
from mstrain.core.shapes import ALIGNMENT, round_up

ARENA, TABLES, FIRST_EXTERNAL = range(3)
"""Indices into a program's arrays."""


class MemoryPlan:
    """The arena holds each thread's scratch, one step's addresses, and the temporary buffers.

    A buffer that only one chain uses lies in the scratch instead, one slice at a time.
    """

    def __init__(self, plan: Plan, target: CpuTarget) -> None:
        self.units = in_units(plan.kernels)
        self.places = {buffer: (n, 0) for n, buffer in enumerate(plan.external, FIRST_EXTERNAL)}
        """Each buffer's location, as (index of the array, byte offset)."""
        self.in_scratch = {POSITION: 0}
        self.bodies: dict[Kernel, tuple[MemoryPlan, Buffer]] = {}
        """For each loop, its body's memory, and the buffer that holds that arena for all parts."""
        arguments = [dict.fromkeys(b for k in unit for b in k.arguments) for unit in self.units]
        for (kernel, *_), buffers in zip(self.units, arguments, strict=True):
            if isinstance(kernel, LoopKernel):
                body = MemoryPlan(kernel.plan, target.for_body(kernel.loop))
                self.bodies[kernel] = body, Buffer(body.arena_bytes * kernel.loop.parts, uint8)
                buffers[self.bodies[kernel][1]] = None
        users = Counter(buffer for buffers in arguments for buffer in buffers)
        private = {b for b, count in users.items() if count == 1 and b not in self.places}
        needs = [self._fill_scratch(unit, private, target) for unit in self.units]
        self.in_scratch[POSITION] = round_up(max(needs, default=0), ALIGNMENT)
        self.scratch_bytes = self.in_scratch[POSITION] + ALIGNMENT
        self.arguments_at = self.scratch_bytes * target.threads
        # A loop takes two tables and its body's arena, and may take a buffer more than once.
        counts = [*map(len, arguments), *(len(each.call_buffers) for each in self.bodies)]
        most = 3 + max(counts, default=0)
        start = self.arguments_at + round_up(most * int64.itemsize, ALIGNMENT)
        uses = [
            [each for each in buffers if each not in self.places and each not in self.in_scratch]
            for buffers in arguments
        ]
        arena = Arena(uses, ALIGNMENT)
        self.places |= {buffer: (ARENA, start + at) for buffer, at in arena.offsets.items()}
        self.arena_bytes: int = start + arena.bytes

    def _fill_scratch(self, unit: Sequence[Kernel], private: set[Buffer], target: CpuTarget) -> int:
        """Place a chain's own buffers after what its matmuls need. Returns the bytes used."""
        if unit[0] in self.bodies:
            return self.bodies[unit[0]][0].scratch_bytes
        if not unit[0].chain:
            return scratch_bytes(unit[0], target.machine)
        needs = (scratch_bytes(one_slice(k)[0], target.machine) for k in unit if k.matmul)
        start, slices = round_up(max(needs, default=0), ALIGNMENT), prod(unit[0].extents[:2])
        parts = {
            buffer: Buffer(buffer.size // slices, buffer.dtype)
            for kernel in unit
            for buffer in kernel.writes
            if buffer in private
        }
        arena = Arena([[parts[b] for b in k.arguments if b in parts] for k in unit], ALIGNMENT)
        self.in_scratch |= {buffer: start + arena.offsets[part] for buffer, part in parts.items()}
        return start + arena.bytes
