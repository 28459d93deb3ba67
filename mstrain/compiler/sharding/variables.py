"""In which layout each rank stores a variable, and the smaller variable that holds its part."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

import numpy as np

from mstrain.compiler.sharding.annotations import reshard
from mstrain.compiler.sharding.placement import Cut, ParallelConfig, Sharding, mesh_axes, rank_count
from mstrain.compiler.sharding.propagation import Propagation
from mstrain.core import Parameter, Tensor
from mstrain.core.dtypes import FLOATS
from mstrain.core.graph import Graph, Node


class VariablePart(Parameter):
    """One rank's shard of a variable. It has values only while the variable resides in it."""

    def __init__(self, variable: Parameter, layout: Sharding, rank: int) -> None:
        nothing = np.zeros((), variable.dtype)
        shape = layout.part_shape(variable.shape, rank)
        super().__init__(Tensor.wrap(np.broadcast_to(nothing, shape)), variable.name)
        self.layout = layout


# By identity, since tensors compare element by element.
_parts: dict[int, dict[ParallelConfig, VariablePart]] = {}


def part_of(variable: Parameter, layout: Sharding, parallel: ParallelConfig) -> VariablePart:
    """Return the shard. Graphs that agree on the sharding share the object and its memory."""
    if id(variable) not in _parts:
        _parts[id(variable)] = {}
        weakref.finalize(variable, _parts.pop, id(variable))
    parts = _parts[id(variable)]
    if parallel not in parts or parts[parallel].layout != layout:
        parts[parallel] = VariablePart(variable, layout, parallel.rank)
    return parts[parallel]


def propagate(
    graph: Graph, inputs: Mapping[Node, Sharding], parallel: ParallelConfig
) -> Propagation:
    """Propagate layouts, and settle those of the variables on the way.

    A variable is stored as a strategy names it, or else as an earlier graph stores it, or else as
    it is first read. So slots follow their gradients, and they their weights.
    """
    leaves = dict(inputs)
    for variable, node in graph.reads.items():
        if (part := _parts.get(id(variable), {}).get(parallel)) is not None:
            leaves[node] = part.layout
    reads = set(graph.reads.values())
    for node in reversed(graph.nodes):
        if node.primitive is reshard and node.inputs[0] in reads:
            leaves[node.inputs[0]] = node.params["layout"]
    propagation = Propagation(graph, leaves)
    while parallel.by_strategies and (
        found := {
            node: layout
            for node in reads - leaves.keys()
            for layout in propagation.wanted[node]
            if layout.cut_by
        }
    ):
        leaves |= found
        propagation = Propagation(graph, leaves)
    if parallel.split_state_from is None:
        return propagation
    for node in _slots(graph, parallel.split_state_from):
        leaves[node] = _spread(node, propagation.offered[node], parallel.devices)
    return Propagation(graph, leaves)


def _slots(graph: Graph, least_bytes: int) -> list[Node]:
    """Find the large state that is updated but not trained: moments and averages."""
    return [
        node
        for variable, node in graph.reads.items()
        if variable in graph.writes and not variable.requires_grad and variable.dtype in FLOATS
        if variable.size > 1 and variable.size * variable.dtype.itemsize >= least_bytes
    ]


def _spread(node: Node, layout: Sharding, devices: int) -> Sharding:
    """Shard one more axis among the replicas: one that divides evenly, or else the longest."""
    spare = [axis for axis in mesh_axes(devices) if axis not in layout.cut_by]
    sizes = layout.part_shape(node.shape, 0)
    axis = max(range(len(sizes)), key=lambda n: (sizes[n] % rank_count(spare) == 0, sizes[n]))
    cut = layout.cuts[axis]
    units = node.shape[axis] if cut.is_even else cut.units
    return layout.with_cut(axis, Cut.of((*cut.axes, *spare), units))
