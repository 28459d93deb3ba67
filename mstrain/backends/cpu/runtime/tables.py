"""Write a plan as the tables of steps that the driver runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from mstrain.backends.cpu.codegen.prefetch import regions_for
from mstrain.backends.cpu.runtime import jit
from mstrain.backends.cpu.runtime.driver import MOST_ARGUMENTS, PLAIN_NUMBER, LoopWord
from mstrain.backends.cpu.schedule.blocking import task_count
from mstrain.backends.cpu.schedule.buffers import TABLES, MemoryPlan
from mstrain.backends.cpu.schedule.kernel_slicing import POSITION, one_slice
from mstrain.backends.cpu.target import CpuTarget
from mstrain.compiler.kernel import Buffer, Kernel
from mstrain.compiler.kernels.loops import LoopKernel
from mstrain.compiler.plan import Plan
from mstrain.core.dispatch import External
from mstrain.core.dtypes import int64
from mstrain.errors import TraceError

CHAIN, LOOP, SHARED = "chain", "loop", "shared"
"""These stand for the driver's functions that run a chain and a loop, and the threads' block."""
BODY_ARENA, FIRST_BOUND = TABLES + 1, TABLES + 2
"""A loop's arguments are its own table, all tables, its body's arena and its buffers."""
ENDLESS = 2**62

Span: TypeAlias = tuple[int, int]


class Address(NamedTuple):
    """One argument of a step, in the words of `driver.Argument`."""

    source: int
    offset: int
    per_iteration: int = 0
    per_task: int = 0


ENDLESS_REGION = Address(0, 0), Address(PLAIN_NUMBER, ENDLESS), Address(PLAIN_NUMBER, 0)
"""The start, stop and step of the region that ends a list of regions to prefetch."""


Place: TypeAlias = Callable[[Buffer], Address]


class Step(NamedTuple):
    function: str
    tasks: int
    arguments: Sequence[Address]


class Tables:
    """Writes the words that `driver` describes."""

    def __init__(self, plan: Plan, target: CpuTarget) -> None:
        self.machine, self.memory = target.machine, MemoryPlan(plan, target)
        self.words: list[int] = []
        self.functions: list[tuple[int, str]] = []
        self.kernels: dict[str, Kernel] = {}
        self._per_repeat = {*plan.inputs, *(output.buffer for output in plan.outputs)}

    def add(self, unit: Sequence[Kernel]) -> Span | None:
        first = unit[0]
        if first.call and isinstance(first.call.primitive, External):
            return None
        return self._write(self._step(unit, self.memory, self._placed, alone=False))

    def _step(self, unit: Sequence[Kernel], memory: MemoryPlan, place: Place, alone: bool) -> Step:
        """Write the unit's own table, if it has one. `alone` says that no other thread may help."""
        first = unit[0]
        if isinstance(first, LoopKernel):
            return self._loop(first, memory, place, alone or first.loop.parts > 1)
        if first.chain:
            return self._chain(unit, memory, place)
        return Step(self._name(first), task_count(first), list(map(place, first.arguments)))

    def _loop(self, kernel: LoopKernel, memory: MemoryPlan, place: Place, alone: bool) -> Step:
        loop, bindings, (body, arena) = kernel.loop, kernel.bindings, memory.bodies[kernel]
        addresses = {
            buffer: Address(BODY_ARENA, offset, 0, body.arena_bytes)
            for buffer, (_, offset) in body.places.items()
        }
        addresses |= {x.inner: Address(n, *x[2:]) for n, x in enumerate(bindings, FIRST_BOUND)}
        steps = [self._step(unit, body, addresses.__getitem__, alone) for unit in body.units]
        if any(len(step.arguments) > MOST_ARGUMENTS for step in steps):
            raise TraceError(
                f"{kernel.nodes[-1].origin.source}: a loop or branch inside this one uses more than"
                f" {MOST_ARGUMENTS} tensors; divide it into several"
            )
        table = Address(TABLES, len(self.words) * int64.itemsize)
        if not alone:
            self.functions.append((len(self.words) + LoopWord.SHARED, SHARED))
        self.words += len(steps), loop.length or ENDLESS, FIRST_BOUND * loop.guarded, 0
        for step in steps:
            self._write(step)
        buffers = map(place, [arena, *(binding.outer for binding in bindings)])
        return Step(LOOP, loop.parts, [table, Address(TABLES, 0), *buffers])

    def _chain(self, unit: Sequence[Kernel], memory: MemoryPlan, place: Place) -> Step:
        scratch, (tasks, iterations, *_) = memory.in_scratch, unit[0].extents
        outer = dict.fromkeys(b for kernel in unit for b in kernel.arguments if b not in scratch)
        numbers = {buffer: number for number, buffer in enumerate(outer, 1)}
        kernels, strides = zip(*map(one_slice, unit), strict=True)
        slice_bytes = {
            buffer: buffer.bytes // (tasks * iterations)
            for steps in strides
            for buffer, (_, per_iteration) in steps.items()
            if buffer in outer and per_iteration * tasks * iterations == buffer.size
        }
        regions = regions_for(kernels, slice_bytes, self.machine)
        table = Address(TABLES, len(self.words) * int64.itemsize)
        self.words += len(unit), iterations, scratch[POSITION]
        for index, (kernel, steps) in enumerate(zip(kernels, strides, strict=True)):
            arguments = [
                Address(0, scratch[each])
                if each in scratch
                else Address(
                    numbers[each], 0, *(n * each.dtype.itemsize for n in steps[each][::-1])
                )
                for each in kernel.arguments
            ]
            for buffer, start, stop, step in regions.get(index, ()):
                size = slice_bytes[buffer]
                arguments += [
                    Address(numbers[buffer], at, size, size * iterations) for at in (start, stop)
                ]
                arguments.append(Address(PLAIN_NUMBER, step))
            if index in regions:
                arguments += ENDLESS_REGION
            self._write(Step(self._name(kernel), task_count(kernel), arguments))
        return Step(CHAIN, tasks, [table, *map(place, outer)])

    def _write(self, step: Step) -> Span:
        start, (name, tasks, arguments) = len(self.words), step
        self.functions.append((start, name))
        self.words += 0, tasks, len(arguments), 0, *(word for each in arguments for word in each)
        return start, len(self.words)

    def _placed(self, buffer: Buffer) -> Address:
        return Address(*self.memory.places[buffer], buffer.bytes * (buffer in self._per_repeat))

    def _name(self, kernel: Kernel) -> str:
        code = kernel.signature()
        body = [(op, dtype.char, args, attribute) for op, dtype, args, attribute in code.body]
        shape = code.extents, code.reduced, code.blocks, bool(code.chain and code.matmul)
        name = jit.name_of(f"{shape} {body}", self.machine)
        self.kernels.setdefault(name, code)
        return name
