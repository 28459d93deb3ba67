"""The compiler's passes, in order, and what they produce."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from mstrain.compiler.graph.chunking import in_chunks
from mstrain.compiler.graph.compounds import expanded
from mstrain.compiler.graph.layout import Layout, choose_orders
from mstrain.compiler.graph.narrowing import narrowed
from mstrain.compiler.graph.rematerialization import rematerialized
from mstrain.compiler.graph.rewrite import Rule, rewrite
from mstrain.compiler.graph.row_masks import with_row_masks
from mstrain.compiler.graph.simplify import simplify
from mstrain.compiler.graph.table_products import with_table_products
from mstrain.compiler.kernel import Access, Buffer, Kernel
from mstrain.compiler.kernels.barriers import without_barriers
from mstrain.compiler.kernels.fusion import fuse
from mstrain.compiler.kernels.loops import LoopKernel, with_loop_kernels
from mstrain.compiler.kernels.order import in_running_order
from mstrain.compiler.lowering.lower import Lowering, dense_view
from mstrain.core.control.loop import Loop, loop_result, run_loop
from mstrain.core.control.recomputation import barrier
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import Array
from mstrain.core.graph import Graph, Node
from mstrain.core.parameter import Parameter
from mstrain.core.shapes import Order, Shape, row_major
from mstrain.core.slice_update import update_slice


class Target(Protocol):
    """What the compiler must know of a device."""

    @property
    def filter_order(self) -> Order:
        """The layout of variables with four axes: convolution weights and their slots."""

    @property
    def skips_rows(self) -> bool:
        """Whether its products can leave out the rows that are masked."""

    def row_padding(self, row_bytes: int) -> int:
        """How many bytes to leave after each row of a large temporary value."""

    def expansion(self, compound: Primitive) -> Rule | None:
        """Return a rule that is better than the compound operation's decomposition, if any."""

    def decomposition(self, primitive: Primitive) -> Rule | None:
        """Return a rule that rewrites the primitive, or None if the device has a kernel for it."""

    def with_loops_prepared(self, graph: Graph) -> Graph:
        """Rewrite the graph's own loops for the device. Inner ones come up with their bodies."""

    def for_body(self, loop: Loop) -> Target:
        """The target for which the loop's body is compiled."""

    def library_orders(self, node: Node, given: Sequence[Order]) -> tuple[Order, ...] | None:
        """Return the layouts of the inputs and the result, if a library computes the node."""

    def chained(self, kernels: list[Kernel], updates: Collection[Buffer]) -> list[Kernel]:
        """Group kernels into chains. No chain may write one of `updates`."""

    def schedule(self, kernel: Kernel) -> list[Kernel]:
        """Divide the kernel into blocks. Return it and any kernels that combine their results."""


class Placed(NamedTuple):
    """A dense tensor outside the arena: an output or a variable."""

    buffer: Buffer
    shape: Shape
    order: Order


@dataclass(frozen=True)
class Plan:
    """Kernels that compute a graph when run in order. Buffers not listed here are temporary."""

    kernels: list[Kernel]
    inputs: list[Buffer]
    outputs: list[Placed]
    variables: dict[Parameter, Placed]
    constants: dict[Buffer, Array]

    @property
    def external(self) -> list[Buffer]:
        variables = (placed.buffer for placed in self.variables.values())
        return [*self.constants, *variables, *self.inputs, *(out.buffer for out in self.outputs)]


def make_plan(graph: Graph, target: Target, input_strides: Sequence[Shape] | None = None) -> Plan:
    """Compile the graph. Inputs are row-major, unless their strides are given in elements."""
    return _plan(graph, target, input_strides, is_body=False)


def _plan_of_body(target: Target, graph: Graph, loop: Loop) -> Plan:
    return _plan(graph, target.for_body(loop), None, is_body=True)


def _plan(
    graph: Graph, target: Target, input_strides: Sequence[Shape] | None, is_body: bool
) -> Plan:
    """All that a loop's body shares with the plan around it is row-major."""
    graph = simplify(with_table_products(expanded(graph, target.expansion)))
    graph = rematerialized(in_chunks(narrowed(graph)))
    graph = with_row_masks(graph) if target.skips_rows else graph
    graph = rewrite(target.with_loops_prepared(graph), target.decomposition)
    views = {node: dense_view(node, row_major(len(node.shape))) for node in graph.inputs}
    for node, strides in zip(graph.inputs, input_strides or (), strict=False):
        views[node] = views[node]._replace(strides=strides)
    layouts = {node: Layout.of_strides(node.shape, view.strides) for node, view in views.items()}

    variables = {}
    for variable, node in (graph.writes | graph.reads).items():
        is_filter = (
            variable.ndim == 4 and graph.writes.get(variable, node).primitive is not update_slice
        )
        order = target.filter_order if is_filter and not is_body else row_major(variable.ndim)
        view = dense_view(node, order)
        variables[variable] = Placed(view.buffer, node.shape, order)
        if variable in graph.reads:
            views[node], layouts[node] = view, Layout(order, node.size)
    constants = {}
    for node in graph.nodes:
        if node.constant is not None:
            views[node] = dense_view(node, row_major(len(node.shape)))
            constants[views[node].buffer] = node.constant

    orders = choose_orders(graph.nodes, layouts, partial(_call_orders, target))
    lowering = Lowering(graph, orders, views, target.row_padding)

    def result(node: Node, order: Order) -> Buffer:
        view: Access = dense_view(node, order)
        lowering.copy(node, view, order)
        buffer: Buffer = view.buffer
        return buffer

    wanted = {n: row_major(len(n.shape)) if is_body else orders.values[n] for n in graph.outputs}
    outputs = [Placed(result(n, wanted[n]), n.shape, wanted[n]) for n in graph.outputs]
    updates = {
        result(node, variables[variable].order): variables[variable].buffer
        for variable, node in graph.writes.items()
        if variable not in lowering.updated_in_place
    }
    kept = (placed.buffer for placed in (*outputs, *variables.values()))
    lowered = with_loop_kernels(lowering.kernels, partial(_plan_of_body, target))
    for kernel in lowered:
        constants |= kernel.plan.constants if isinstance(kernel, LoopKernel) else {}
    fused = fuse(lowered, {*updates, *kept})

    def schedule(kernel: Kernel) -> list[Kernel]:
        return [kernel] if kernel.call or kernel.blocks else target.schedule(kernel)

    scheduled = [part for kernel in target.chained(fused, updates) for part in schedule(kernel)]
    kernels = without_barriers(in_running_order(scheduled, updates), set(updates.values()))
    used = {buffer for kernel in kernels for buffer in kernel.reads}
    return Plan(
        [schedule(kernel)[0] for kernel in kernels],
        [views[node].buffer for node in graph.inputs],
        outputs,
        variables,
        {buffer: array for buffer, array in constants.items() if buffer in used},
    )


def _call_orders(target: Target, node: Node, given: Sequence[Order]) -> tuple[Order, ...] | None:
    """Return the layouts of the inputs and the result, if the node is lowered to a call."""
    if node.primitive is barrier:
        return (*given, given[0])
    if node.primitive in (run_loop, loop_result):
        return tuple(row_major(len(each.shape)) for each in (*node.inputs, node))
    return target.library_orders(node, given)
