"""Lower a graph: give each materialized value a buffer view and the kernels that fill it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from mstrain.compiler.graph.compounds import Routine
from mstrain.compiler.graph.editing import readers_of
from mstrain.compiler.graph.layout import Orders
from mstrain.compiler.graph.materialize import VIEWS, materialized_nodes, view_of
from mstrain.compiler.kernel import Access, Axis, Body, Buffer, KDim, Kernel
from mstrain.compiler.lowering.affine import Position, SplitWanted
from mstrain.compiler.lowering.expressions import Expressions, Point
from mstrain.compiler.lowering.unroll import unrolled
from mstrain.compiler.lowering.winograd_transform import Matrix, multiplied, transform
from mstrain.core import primitives as p
from mstrain.core.control.recomputation import barrier
from mstrain.core.dtypes import DType, float32, float64, int64
from mstrain.core.graph import Graph, Node
from mstrain.core.parameter import Parameter
from mstrain.core.shapes import Order, Shape, dense_strides, row_major, with_size
from mstrain.core.slice_update import update_slice

PADDED_ROWS = 64
"""Fewer rows than this cause no cache conflicts, and are not padded."""
SHORT_SUM = 32
"""This many terms, added one after another, stay within a few units in the last place."""
ROW_TOTALS = 32
"""A sum along the innermost axis is spread over about this many vector lanes or GPU threads."""


def dense_view(node: Node, order: Order) -> Access:
    return Access(Buffer(node.size, node.dtype), 0, dense_strides(node.shape, order))


class Lowering:
    """Makes one kernel for each materialized value. Fusion joins them afterwards."""

    def __init__(
        self,
        graph: Graph,
        orders: Orders,
        leaves: Mapping[Node, Access],
        row_padding: Callable[[int], int],
    ) -> None:
        self._row_padding = row_padding
        self.orders, self._calls = orders
        self._in_calls = {
            each
            for call in self._calls
            if call.primitive is not barrier
            for each in (call, *call.inputs)
        }
        self._dense: dict[tuple[Node, Order], Access] = {}
        self.views = dict(leaves)
        self.kernels: list[Kernel] = []
        self._program_index = 0
        self.updated_in_place = _updated_in_place(graph)
        materialized = materialized_nodes(graph, orders)
        # A value that is also wanted padded is materialized once, inside its padding.
        self._hosts = {
            node.inputs[0]: node
            for node in graph.nodes
            if node in materialized
            and node.primitive is p.pad
            and node.inputs[0] not in self._calls
        }
        for self._program_index, node in enumerate(graph.nodes):
            if node in materialized and node not in self.views:
                self._materialize(node)
            elif node.primitive in VIEWS and (view := self._viewed(node)):
                self.views[node] = view

    def copy(self, node: Node, view: Access, order: Order) -> None:
        """Also write the value of `node` to `view`."""
        if node.size:
            self._add(node.shape, order, lambda e, at: e.write(view, at, e.element(node, at)))

    def _viewed(self, node: Node) -> Access | None:
        (source,) = node.inputs
        is_number = source.constant is not None and source.size == 1
        return None if is_number or source not in self.views else view_of(self.views[source], node)

    def _materialize(self, node: Node) -> None:
        order, host = self.orders[node], self._hosts.get(node)
        if node in self.updated_in_place.values():
            view = self.views[node.inputs[0]]
        elif host is None or host in self.views:
            view = self._new_view(node, order)
        else:
            self.views[host] = self._new_view(host, order)
            view = self._surround(host, self.views[host])
        if isinstance(node.primitive, Routine):
            self._routine(node, view)
        elif node.primitive is barrier:
            view = self._barrier(node)
        elif node in self._calls:
            self._call(node, view, map(self._without_gaps, node.inputs, self._calls[node]))
        elif isinstance(node.primitive, p.Contract):
            self._matmul(node, view)
        elif node.primitive is transform:
            self._transform(node, view, **node.params)
        elif node.primitive is update_slice:
            self._update_slice(node, view, **node.params)
        elif node.primitive is p.scatter_add:
            self._scatter_add(node, view, **node.params)
        elif isinstance(node.primitive, p.Reduction):
            self._reduce(node, view, node.params["axes"])
        elif node.primitive is p.pad:
            self.copy(node.inputs[0], self._surround(node, view), order)
        elif node.primitive is p.concat:
            self._concat(node, view, **node.params)
        else:
            self._add(node.shape, order, lambda e, at: e.write(view, at, e.compute(node, at)))
        self.views[node] = view

    def _new_view(self, node: Node, order: Order) -> Access:
        inner = next((axis for axis in reversed(order) if node.shape[axis] > 1), None)
        if inner is None or node in self._in_calls or node.size < PADDED_ROWS * node.shape[inner]:
            return dense_view(node, order)
        size = node.dtype.itemsize
        length = node.shape[inner] + self._row_padding(node.shape[inner] * size) // size
        shape = with_size(node.shape, inner, length)
        return Access(Buffer(prod(shape), node.dtype), 0, dense_strides(shape, order))

    def _call(self, node: Node, view: Access, inputs: Iterable[Access]) -> None:
        body = Body()
        operands = [body.add("operand", at.buffer.dtype, attribute=at) for at in inputs]
        body.add("call", node.dtype, *operands, attribute=view)
        self.kernels.append(
            Kernel(
                (1,), (False,), tuple(body.instructions), (node,), program_index=self._program_index
            )
        )

    def _barrier(self, node: Node) -> Access:
        """The result lies just as the first input does, whose buffer will take its place."""
        inputs = list(map(self._in_memory, node.inputs))
        view = inputs[0]._replace(buffer=Buffer(inputs[0].buffer.size, node.dtype))
        self._call(node, view, inputs)
        return view

    def _in_memory(self, node: Node) -> Access:
        return self.views.get(node) or self._without_gaps(node, self.orders[node])

    def _routine(self, node: Node, view: Access) -> None:
        body = Body()
        operands = [body.add("routine", node.dtype, attribute=node.params["problem"])]
        for x in node.inputs:
            operands.append(body.add("operand", x.dtype, attribute=self._in_memory(x)))
        body.add("call", node.dtype, *operands, attribute=view)
        tasks, instructions = node.params["tasks"], tuple(body.instructions)
        self.kernels.append(
            Kernel((tasks,), (False,), instructions, (node,), (1,), self._program_index)
        )

    def _without_gaps(self, node: Node, order: Order) -> Access:
        """Return a dense view of the value in `order`, copying it only if there is none."""
        if (node, order) not in self._dense:
            view = dense_view(node, order)
            self.copy(node, view, order)
            match self.kernels[-1].body if node.size else ():
                case [("load", _, (), Access(buffer, 0, strides)), ("store", _, (0,), written)] if (
                    strides == written.strides and buffer.size == node.size
                ):
                    view = view._replace(buffer=buffer)
                    self.kernels.pop()
            self._dense[node, order] = view
        return self._dense[node, order]

    def _surround(self, pad: Node, view: Access) -> Access:
        """Write a pad's fill, and return the region that is left for its input."""
        ranges, order = pad.params["ranges"], self.orders[pad]
        margins = [[range(size) for size in pad.shape]]
        if all(span.step == 1 for span in ranges):
            rest = margins.pop()
            for axis in order:
                for side in range(ranges[axis].start), range(ranges[axis].stop, pad.shape[axis]):
                    margins.append([*rest[:axis], side, *rest[axis + 1 :]])
                rest[axis] = ranges[axis]
        for margin in filter(all, margins):
            self._fill(pad, _region(view, margin), tuple(map(len, margin)), pad.params["fill"])
        return _region(view, ranges)

    def _fill(self, node: Node, view: Access, shape: Shape, number: float) -> None:
        def fill(e: Expressions, point: Point) -> None:
            e.write(view, point, e.body.constant(number, node.dtype))

        self._add(shape, self.orders[node], fill, node)

    def _concat(self, node: Node, view: Access, *, axis: int) -> None:
        start = 0
        for piece in node.inputs:
            region = view._replace(offset=view.offset + start * view.strides[axis])
            self.copy(piece, region, self.orders[node])
            start += piece.shape[axis]

    def _reduce(self, node: Node, view: Access, axes: Shape) -> None:
        (source,) = node.inputs
        assert source.size > node.size, "fusion cannot tell a reduction that has no axes"

        def reduce(dtype: DType, e: Expressions, point: Point) -> None:
            term = e.body.cast(e.element(source, point), dtype)
            total = e.body.cast(e.body.add(str(node.primitive), dtype, term), node.dtype)
            kept = (Position() if axis in axes else at for axis, at in enumerate(point))
            e.write(view, tuple(kept), total)

        def accumulated_in(dtype: DType) -> Kernel:
            build = partial(reduce, dtype)
            return self._kernel(source.shape, self.orders[source], build, node, axes)

        kernel = accumulated_in(node.dtype)
        if node.params.get("accurate") and node.dtype == float32 and _would_drift(kernel):
            kernel = accumulated_in(float64)
        self.kernels.append(unrolled(kernel))

    def _transform(self, node: Node, view: Access, axes: Shape, matrices: Sequence[Matrix]) -> None:
        """Each point of the kernel reads and writes all that lies along the two axes."""
        (source,), (down, across) = node.inputs, axes

        def both_ways(e: Expressions, point: Point) -> None:
            def at(row: int, column: int) -> Point:
                moved = {down: Position(row), across: Position(column)}
                return tuple(moved.get(axis, position) for axis, position in enumerate(point))

            columns = []
            for column in range(source.shape[across]):
                values = [e.element(source, at(row, column)) for row in range(source.shape[down])]
                columns.append(multiplied(e.body, matrices[0], values))
            for row, halfway in enumerate(zip(*columns, strict=True)):
                for column, value in enumerate(multiplied(e.body, matrices[1], halfway)):
                    e.write(view, at(row, column), value)

        shape = tuple(1 if axis in axes else size for axis, size in enumerate(node.shape))
        self._add(shape, self.orders[node], both_ways, node)

    def _scatter_add(self, node: Node, view: Access, *, axis: int, size: int) -> None:
        updates, indices = node.inputs
        after = axis + len(indices.shape)

        def scatter(e: Expressions, point: Point) -> None:
            position, valid = e.look_up(indices, point[axis:after], size)
            update = e.select(valid, e.element(updates, point), 0)
            e.write(view, (*point[:axis], position, *point[after:]), update, "accumulate")

        self._fill(node, view, node.shape, 0)
        self._add(updates.shape, row_major(len(updates.shape)), scatter, node, range(axis, after))

    def _update_slice(self, node: Node, view: Access, *, axis: int) -> None:
        """Rewrite the window nearest to the slice that lies inside, so no two points collide."""
        whole, values, start = node.inputs
        length = values.shape[axis]

        def update(e: Expressions, point: Point) -> None:
            wanted = e.body.cast(e.element(start, ()), int64)
            position = e.clamp_value(wanted, node.shape[axis] - length + 1)[0] + point[axis]
            own, inside = e.clamp_value(e.body.add("sub", int64, e.value(position), wanted), length)
            there, here = ((*point[:axis], at, *point[axis + 1 :]) for at in (position, own))
            choices = e.element(values, here), e.element(whole, there)
            e.write(view, there, e.body.add("where", node.dtype, *inside, *choices))

        if node not in self.updated_in_place.values():
            self.copy(whole, view, self.orders[node])
        self._add(values.shape, self.orders[node], update, node)

    def _matmul(self, node: Node, view: Access) -> None:
        equation = p.Equation.parse(node.params["equation"])
        sizes = equation.sizes(*(operand.shape for operand in node.inputs[:2]))
        labels = equation.result + equation.summed
        shape, rank = tuple(sizes[label] for label in labels), len(equation.result)
        factors: list[int | None] = []

        def multiply(e: Expressions, point: Point) -> None:
            factors.clear()
            for operand, own in zip(node.inputs, equation[:2], strict=False):
                index = e.element(operand, tuple(point[labels.index(label)] for label in own))
                op, dtype, shift, access = e.body.instructions[index]
                in_memory = op == "load" and not shift
                factors.append(
                    e.body.add("operand", dtype, attribute=access) if in_memory else None
                )
            operands = [factor for factor in factors if factor is not None]
            if mask := node.params.get("mask"):
                flags = e.element(node.inputs[2], tuple(point[labels.index(n)] for n in mask))
                operands += _mask_operand(e.body, flags, mask[0] in equation.summed)
            e.write(view, point[:rank], e.body.add("matmul", node.dtype, *operands))

        while True:
            kernel = self._kernel(
                shape, row_major(len(shape)), multiply, node, range(rank, len(shape))
            )
            if None not in factors:
                self.kernels.append(_with_k_dims(kernel))
                return
            # An operand needs a buffer view. Materialize the source of its views, or itself.
            operand = base = node.inputs[factors.index(None)]
            while base not in self.views and base.primitive in VIEWS:
                base = base.inputs[0]
            self._materialize(operand if base in self.views else base)

    def _add(self, *arguments: Any) -> None:
        self.kernels.append(self._kernel(*arguments))

    def _kernel(
        self,
        shape: Shape,
        order: Order,
        build: Callable[[Expressions, Point], None],
        node: Node | None = None,
        reduced: Collection[int] = (),
    ) -> Kernel:
        """Run `build` at the general point of `shape`, splitting loops until it asks no more."""
        loops = [(axis, shape[axis]) for axis in order]
        while True:
            expressions = Expressions([extent for _, extent in loops], self.views)
            point = [Position()] * len(shape)
            for loop, (axis, extent) in enumerate(loops):
                point[axis] = point[axis] * extent + expressions.counter(loop)
            try:
                build(expressions, tuple(point))
                break
            except SplitWanted as split:
                axis, extent = loops[split.loop]
                pieces = [(axis, extent // split.inner), (axis, split.inner)]
                loops[split.loop : split.loop + 1] = pieces
        return (
            Kernel(
                tuple(expressions.extents),
                tuple(axis in reduced for axis, _ in loops),
                tuple(expressions.body.instructions),
                (*expressions.nodes, node) if node else tuple(expressions.nodes),
                program_index=self._program_index,
            )
            .pruned()
            .coalesced()
        )


def _updated_in_place(graph: Graph) -> dict[Parameter, Node]:
    """The variables whose only reader is the slice update that gives their new value."""
    updates = {x: node for x, node in graph.writes.items() if node.primitive is update_slice}
    readers = readers_of(graph) if updates else {}
    return {
        variable: node
        for variable, node in updates.items()
        if node.inputs[0] is graph.reads.get(variable) and readers[node.inputs[0]] == [node]
    }


def _mask_operand(body: Body, flags: int, is_summed: bool) -> list[int]:
    op, dtype, shift, access = body.instructions[flags]
    if op != "load" or shift:
        return []
    operand = body.add("operand", dtype, attribute=access)
    return [body.add("live_terms" if is_summed else "live_rows", dtype, operand)]


def _would_drift(kernel: Kernel) -> bool:
    totals = min(kernel.extents[-1], ROW_TOTALS) if kernel.reduced[-1] else 1
    return kernel.reduced_size > SHORT_SUM * totals


def _region(view: Access, ranges: Sequence[range]) -> Access:
    spans = list(zip(ranges, view.strides, strict=True))
    offset = view.offset + sum(span.start * stride for span, stride in spans)
    return Access(view.buffer, offset, tuple(span.step * stride for span, stride in spans))


def _with_k_dims(kernel: Kernel) -> Kernel:
    """Move the summed axes out of the iteration space and into the matmul."""
    assert kernel.matmul is not None
    left, right = (kernel.body[operand].attribute.strides for operand in kernel.matmul.args[:2])
    axes = list(enumerate(zip(kernel.extents, kernel.reduced, strict=True)))
    k_dims = tuple(KDim(n, left[axis], right[axis]) for axis, (n, summed) in axes if summed)
    kept = [Axis(n, False, axis) for axis, (n, summed) in axes if not summed]
    if kernel.mask:
        op, access = kernel.mask
        along = [access.strides[axis] for axis, (_, summed) in axes if summed]
        across = [access.strides[axis.source or 0] for axis in kept]
        if (along != [1] or any(across)) if op == "live_terms" else any(along):
            body = (
                at._replace(args=at.args[:2]) if at.op == "matmul" else at for at in kernel.body
            )
            kernel = replace(kernel, body=tuple(body)).pruned()
    return kernel.with_k_dims(k_dims).reshaped(kept).coalesced()
