"""A plan as machine code and tables of numbers, which can be cached on disk."""

from __future__ import annotations

import gc
import marshal
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias

from mstrain.backends.cache import cached
from mstrain.backends.cpu.codegen.prefetch import regions_for
from mstrain.backends.cpu.runtime import jit
from mstrain.backends.cpu.runtime.driver import PLAIN_NUMBER
from mstrain.backends.cpu.runtime.parallel_compile import compile_all
from mstrain.backends.cpu.schedule.blocking import task_count
from mstrain.backends.cpu.schedule.buffers import TABLES, MemoryPlan
from mstrain.backends.cpu.schedule.kernel_slicing import POSITION, one_slice
from mstrain.backends.cpu.target import CpuTarget
from mstrain.compiler.kernel import Buffer, Kernel
from mstrain.compiler.plan import Plan, make_plan
from mstrain.core.dispatch import External
from mstrain.core.dtypes import int64
from mstrain.core.graph import Graph, Node
from mstrain.core.shapes import Order, Shape

CHAIN = "chain"
"""Stands for the driver's function that runs a chain."""

Span: TypeAlias = tuple[int, int]
Operand: TypeAlias = tuple[int, int, int, str]
"""The number of an array, a byte offset into it, a count of elements and their dtype."""


class Address(NamedTuple):
    """One argument of a step, in the words of `driver.Argument`."""

    source: int
    offset: int
    per_iteration: int = 0
    per_task: int = 0


ENDLESS_REGION = Address(0, 0), Address(PLAIN_NUMBER, 2**62), Address(PLAIN_NUMBER, 0)
"""The start, stop and step of the region that ends a list of regions to prefetch."""


class Executable(NamedTuple):
    """A compiled plan. It holds only plain values, so that `marshal` can store it."""

    code: dict[str, bytes]
    words: list[int]
    """The tables of all chains, and a step for each unit of the plan."""
    functions: list[tuple[int, str]]
    """The words that are to hold a function's address, with its name."""
    units: list[Span | None]
    """The span of words of each unit's step. None stands for the next of `calls`."""
    calls: list[tuple[int, list[Operand]]]
    """For each external operation, the index of an equal node in the graph, and its operands."""
    scratch_bytes: int
    arguments_at: int
    arena_bytes: int
    constants: list[int | bytes]
    """Each constant, as the index of its node in the graph or as its bytes."""
    variable_orders: list[Order]
    output_orders: list[Order]


def executable_for(
    graph: Graph, target: CpuTarget, input_strides: Sequence[Shape] | None = None
) -> Executable:
    """Compile the graph, or load it from the cache if any process has compiled an equal one."""

    def build() -> bytes:
        with _collecting_rarely():
            plan = make_plan(graph, target, input_strides)
            return marshal.dumps(tuple(executable_of_plan(plan, graph, target)))

    name = jit.name_of(f"{_described(graph)} {input_strides} {target.threads}", target.machine)
    return Executable(*marshal.loads(cached(name, build)))


def executable_of_plan(plan: Plan, graph: Graph, target: CpuTarget) -> Executable:
    tables = _Tables(plan, target)
    memory = tables.memory
    units = [tables.add(unit) for unit in memory.units]
    indices = {id(node.constant): index for index, node in enumerate(graph.nodes)}
    externals = {
        _operation(node): index
        for index, node in enumerate(graph.nodes)
        if isinstance(node.primitive, External)
    }
    return Executable(
        compile_all(tables.kernels, target.machine, target.threads),
        tables.words,
        tables.functions,
        units,
        [
            (externals[_operation(k.call)], tables.operands(k))
            for k in plan.kernels
            if k.call and not k.routine
        ],
        memory.scratch_bytes,
        memory.arguments_at,
        memory.arena_bytes,
        [indices[id(x)] if id(x) in indices else x.tobytes() for x in plan.constants.values()],
        [plan.variables[variable].order for variable in graph.writes | graph.reads],
        [output.order for output in plan.outputs],
    )


class _Tables:
    """Writes the words that `driver` describes."""

    def __init__(self, plan: Plan, target: CpuTarget) -> None:
        self.machine, self.memory = target.machine, MemoryPlan(plan, target)
        self.words: list[int] = []
        self.functions: list[tuple[int, str]] = []
        self.kernels: dict[str, Kernel] = {}
        self._per_repeat = {*plan.inputs, *(output.buffer for output in plan.outputs)}

    def add(self, unit: Sequence[Kernel]) -> Span | None:
        first = unit[0]
        if first.call and not first.routine:
            return None
        if not first.chain:
            return self._step(self._name(first), task_count(first), self._placed(first.arguments))
        return self._chain(unit)

    def operands(self, kernel: Kernel) -> list[Operand]:
        return [(*self.memory.places[b], b.size, b.dtype.name) for b in kernel.call_buffers]

    def _chain(self, unit: Sequence[Kernel]) -> Span:
        scratch, (tasks, iterations, *_) = self.memory.in_scratch, unit[0].extents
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
            self._step(self._name(kernel), task_count(kernel), arguments)
        return self._step(CHAIN, tasks, [table, *self._placed(list(outer))])

    def _step(self, name: str, tasks: int, arguments: Sequence[Address]) -> Span:
        start = len(self.words)
        self.functions.append((start, name))
        self.words += 0, tasks, len(arguments), 0, *(word for each in arguments for word in each)
        return start, len(self.words)

    def _placed(self, buffers: Sequence[Buffer]) -> list[Address]:
        return [Address(*self.memory.places[b], b.bytes * (b in self._per_repeat)) for b in buffers]

    def _name(self, kernel: Kernel) -> str:
        code = kernel.signature()
        body = [(op, dtype.char, args, attribute) for op, dtype, args, attribute in code.body]
        shape = code.extents, code.reduced, code.blocks, bool(code.chain and code.matmul)
        name = jit.name_of(f"{shape} {body}", self.machine)
        self.kernels.setdefault(name, code)
        return name


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Collect garbage rarely, since compiling makes millions of small objects."""
    before = gc.get_threshold()
    gc.set_threshold(200_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _operation(node: Node) -> Hashable:
    return node.primitive, *node.params.items()


def _described(graph: Graph) -> list[Any]:
    """Describe all that decides how a graph is compiled, for the cache key."""
    indices = {node: index for index, node in enumerate(graph.nodes)}
    nodes = [
        (
            node.shape,
            node.dtype.char,
            node.primitive,
            [indices[operand] for operand in node.inputs],
            node.params,
            None if node.constant is None else sha256(node.constant.tobytes()).hexdigest(),
        )
        for node in graph.nodes
    ]
    variables = [
        [indices.get(part.get(variable)) for part in (graph.reads, graph.writes)]  # type: ignore[arg-type]
        for variable in graph.writes | graph.reads
    ]
    return [
        nodes,
        variables,
        [[indices[node] for node in part] for part in (graph.inputs, graph.outputs)],
    ]
