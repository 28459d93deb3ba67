"""Write one rank's graph, following the placements that propagation chose."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from mstrain.compiler.graph.loops import BatchAxes
from mstrain.compiler.graph.simplify import simplify
from mstrain.compiler.sharding.annotations import SAMPLES, operands, reshard
from mstrain.compiler.sharding.buckets import join_exchanges
from mstrain.compiler.sharding.collectives import Channel
from mstrain.compiler.sharding.explain import CollectiveSummary, TensorSummary
from mstrain.compiler.sharding.placement import Cut, ParallelConfig, Sharding
from mstrain.compiler.sharding.propagation import Placement, Propagation, summed_as
from mstrain.compiler.sharding.resharding import Held, Resharder
from mstrain.compiler.sharding.variables import VariablePart, part_of, propagate
from mstrain.core import Parameter, Tensor
from mstrain.core.control.loop import emit, loop_result, run_loop
from mstrain.core.control.recomputation import barrier
from mstrain.core.graph import Graph, Node, Origin
from mstrain.core.scope import scope
from mstrain.core.shapes import Order, Shape, Spec
from mstrain.core.sharding_rules import Part
from mstrain.core.tracing import Trace, tracing


@dataclass(frozen=True)
class RankGraph:
    """One rank's share of a graph. Its outputs are whole, and the same on every rank."""

    graph: Graph
    """Any back end compiles it. It has one more output than the whole graph if it communicates."""
    parallel: ParallelConfig
    own_rows: frozenset[int]
    """The inputs for which the caller passes only this rank's shard of the batch."""
    input_keys: list[tuple[slice, ...]]
    """The slice to take of each array that the caller passes."""
    parts: dict[Parameter, VariablePart]
    """The variables that are stored split, and what stands for each in `graph`."""
    channels: list[Channel]
    collectives: list[CollectiveSummary]
    tensors: list[TensorSummary]


def partition(
    graph: Graph,
    parallel: ParallelConfig,
    own_rows: Collection[int] = (),
    filter_order: Order | None = None,
) -> RankGraph:
    """Inputs are handed over whole, except that those at `own_rows` have only the rank's rows.

    `filter_order` is how the back end stores variables of four axes; it saves rearranging them.
    """
    graph = simplify(graph)
    _give_variables_leaves(graph)
    rows = [graph.inputs[position] for position in own_rows]
    offered = {x: Sharding.by_rows(x.shape, parallel.devices) for x in _batch(graph) + rows}
    propagation = propagate(graph, offered, parallel)
    orders = {x.shape: filter_order for x in graph.reads if x.ndim == 4 and filter_order}
    with tracing() as trace, scope.changed(precision=None, origin=Origin()):
        writer = _Writer(trace, propagation, parallel, orders)
        keys = [writer.add_input(node, node in rows) for node in graph.inputs]
        writer.add_computation(graph)
    buckets = join_exchanges(trace.graph, writer.resharder.exchanges)
    return RankGraph(
        trace.graph,
        parallel,
        frozenset(own_rows),
        keys,
        writer.parts,
        list(dict.fromkeys(bucket.collective.params["channel"] for bucket in buckets)),
        list(map(CollectiveSummary.of, buckets)),
        [
            TensorSummary.of(role, name, node, writer.layouts[node], parallel.rank)
            for role, name, node in _named_tensors(graph)
        ],
    )


def _give_variables_leaves(graph: Graph) -> None:
    """Give each variable that is read or written a leaf, which carries its sharding."""
    live = set(graph.nodes)
    graph.reads = {variable: node for variable, node in graph.reads.items() if node in live}
    unread = {x: Node(x.shape, x.dtype) for x in graph.writes if x not in graph.reads}
    graph.reads |= unread
    graph.nodes[:0] = unread.values()


def _batch(graph: Graph) -> list[Node]:
    """Return the inputs that count as the batch: those as long as the first with any rows."""
    if any(node.primitive is reshard for node in graph.nodes):
        return []
    candidates = [node for node in graph.inputs if node.shape[:1] > (1,)]
    return [node for node in candidates if node.shape[0] == candidates[0].shape[0]]


def _named_tensors(graph: Graph) -> Iterator[tuple[str, str, Node]]:
    yield from (("input", str(position), node) for position, node in enumerate(graph.inputs))
    yield from (("variable", variable.name, node) for variable, node in graph.reads.items())
    handed_on = set(graph.outputs)
    for node in graph.nodes:
        if not node.origin.backward:
            cell = node.origin.cell
            handed_on.update(
                x for x in node.inputs if x.origin.cell != cell or node.primitive is reshard
            )
    for node in graph.nodes:
        if node in handed_on and node.primitive and node.size > 1 and not node.origin.backward:
            yield "activation", node.origin.cell, node


class _Writer:
    """Traces, for each node of the whole graph, what one rank does for it."""

    def __init__(
        self,
        trace: Trace,
        propagation: Propagation,
        parallel: ParallelConfig,
        orders: Mapping[Shape, Order],
    ) -> None:
        self._trace, self._propagation, self._parallel = trace, propagation, parallel
        self._rank = parallel.rank
        self._versions: dict[Node, dict[Sharding, Held]] = {}
        self._loops: dict[Node, tuple[list[Tensor], frozenset[int]]] = {}
        self.resharder = Resharder(parallel.rank, orders)
        self.parts: dict[Parameter, VariablePart] = {}
        self.layouts: dict[Node, Sharding] = {}
        """The sharding in which each value is produced."""

    def add_input(self, node: Node, own_rows: bool) -> tuple[slice, ...]:
        layout = self._propagation.offered[node] if own_rows else self._propagation.needed(node)
        part = self._trace.input(Spec(layout.part_shape(node.shape, self._rank), node.dtype))
        self._keep(node, Held(part, layout, node.shape))
        return () if own_rows or not layout.cut_by else layout.slices(node.shape, self._rank)

    def add_computation(self, graph: Graph) -> None:
        offered = self._propagation.offered
        for variable, node in graph.reads.items():
            part = self._trace.read(self._stored(variable, offered[node]))
            self._keep(node, Held(part, offered[node], node.shape))
        for node in graph.nodes:
            if node.constant is not None:
                self._keep(node, Held(Tensor.wrap(node.constant), offered[node], node.shape))
            elif node.primitive is loop_result:
                self._keep(node, self._loop_result(node))
            elif node.primitive is not None:
                self.resharder.stage += scope.origin.backward and not node.origin.backward
                scope.origin = node.origin
                if node.primitive is run_loop:
                    self._add_loop(node, self._propagation.placements[node])
                else:
                    self._keep(node, self._computed(node, self._propagation.placements[node]))
        for node in graph.outputs:
            scope.origin = node.origin
            self._trace.output(self._in_layout(node, Sharding.whole(node.shape)).part)
        for variable, node in graph.writes.items():
            scope.origin = node.origin
            layout = offered[graph.reads[variable]]
            self._trace.write(self._stored(variable, layout), self._in_layout(node, layout).part)

    def _stored(self, variable: Parameter, layout: Sharding) -> Parameter:
        if layout.cut_by:
            self.parts[variable] = part_of(variable, layout, self._parallel)
        return self.parts.get(variable, variable)

    def _keep(self, node: Node, held: Held) -> None:
        self._versions[node], self.layouts[node] = {held.layout: held}, held.layout

    def _in_layout(self, node: Node, goal: Sharding) -> Held:
        versions = self._versions[node]
        if self.layouts[node] in versions and self.layouts[node].partial - goal.partial:
            self._versions[node] = versions = self._summed(node)
        if goal not in versions:
            coarser = (x for layout, x in versions.items() if layout.shared(goal) == layout)
            source = next(chain(coarser, versions.values()))
            versions[goal] = self.resharder.convert(source, goal)
        return versions[goal]

    def _summed(self, node: Node) -> dict[Sharding, Held]:
        """Add a partial sum up once for all its readers, scattering it if they all want parts."""
        (held,) = self._versions[node].values()
        with scope.changed(origin=node.origin):
            held = self.resharder.convert(held, self._propagation.once_summed(node))
            return {held.layout: held._replace(part=held.part.astype(node.dtype))}

    def _add_loop(self, node: Node, placement: Placement) -> None:
        """No body holds a collective, so a loop that mixes samples runs whole on every rank."""
        given = list(map(self._in_layout, node.inputs, self._propagation.operand_layouts(node)))
        loop = node.params["loop"]
        if SAMPLES in placement.cuts and (batch := BatchAxes.of(loop)):
            loop = batch.for_rows(len(placement.cuts[SAMPLES].span(batch.rows, self._rank)))
        after = frozenset[int]().union(*(held.after for held in given))
        self._loops[node] = emit(loop, [held.part for held in given]), after

    def _loop_result(self, node: Node) -> Held:
        results, after = self._loops[node.inputs[0]]
        layout = self._propagation.placements[node].result
        return Held(results[node.params["index"]], layout, node.shape, after)

    def _computed(self, node: Node, placement: Placement) -> Held:
        assert node.primitive is not None
        layouts = self._propagation.operand_layouts(node)
        given = list(map(self._in_layout, operands(node), layouts))
        if node.primitive is barrier:  # it waits for its second input, in whatever layout
            given.append(next(iter(self._versions[node.inputs[1]].values())))
        inputs, layout, dtype = [held.part for held in given], placement.result, node.dtype
        if layout.partial and summed_as(dtype) != dtype:
            dtype = summed_as(dtype)
            inputs = [_widened(x, node) for x in inputs]
        shape = layout.part_shape(node.shape, self._rank)
        if 0 in shape or (placement.labels.summed and any(x.size == 0 for x in inputs)):
            result = Tensor.wrap(np.zeros((), dtype)).broadcast_to(shape)
        else:
            units = placement.units
            spans = {x: cut.span(units[x], self._rank) for x, cut in placement.cuts.items()}
            result = node.primitive.on_part(Part(shape, spans, units), *inputs, **node.params)
        held = Held(result, layout, node.shape, frozenset().union(*(x.after for x in given)))
        if placement.labels.summed or not placement.reduced:
            return held
        return self._combined(node, held, layouts[0])

    def _combined(self, node: Node, held: Held, operand: Sharding) -> Held:
        """Finish an extremum: gather each rank's own, and take the extremum of those."""
        assert node.primitive is not None
        cuts, shape = list(held.layout.cuts), list(node.shape)
        for axis, cut in enumerate(operand.cuts):
            if cut != cuts[axis]:
                cuts[axis], shape[axis] = Cut(cut.axes, cut.parts), cut.parts
        candidates = held._replace(layout=Sharding(tuple(cuts)), shape=tuple(shape))
        gathered = self.resharder.convert(candidates, held.layout)
        result = node.primitive(gathered.part, **node.params)
        return held._replace(part=result, after=gathered.after)


def _widened(x: Tensor, node: Node) -> Tensor:
    """Cast an operand to the dtype of the partial sum. Indices keep their values."""
    return x.astype(summed_as(node.dtype)) if x.dtype == node.dtype else x
