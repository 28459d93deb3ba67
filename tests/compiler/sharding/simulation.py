"""Run all ranks of a graph in one process, with NumPy in the place of the collectives."""

import numpy as np

from mstrain import context
from mstrain.compiler.graph.simplify import simplify
from mstrain.compiler.sharding import Sharding
from mstrain.compiler.sharding.collectives import Collective
from mstrain.core.executor import ReferenceExecutor
from mstrain.core.shapes import Spec
from mstrain.runtime.capture import graph_of, rank_graph_of
from tests.compiling import assert_close

RECEIVED = {
    "all_reduce": lambda sent, place: sent.sum(0, dtype=sent.dtype),
    "all_gather": lambda sent, place: sent[:, 0],
    "reduce_scatter": lambda sent, place: sent.sum(0, dtype=sent.dtype)[place : place + 1],
    "all_to_all": lambda sent, place: sent[:, place],
}


def share_of(function, *inputs, rank=0, own_rows=(), **settings):
    settings.setdefault("parallel_mode", "semi_auto_parallel")
    with context.auto_parallel_context(global_rank=rank, **settings):
        return rank_graph_of(function, *inputs, own_rows=own_rows)


def interpret(graph, inputs, state):
    """Yields each collective with its input, and takes its result. Returns outputs and writes."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    values |= {node: state(variable) for variable, node in graph.reads.items()}
    for node in graph.live_nodes():
        arrays = [values[operand] for operand in node.inputs]
        if isinstance(node.primitive, Collective):
            values[node] = yield node, arrays[0]
        elif node.primitive is not None:
            spec = Spec(node.shape, node.dtype)
            values[node] = ReferenceExecutor().run(node.primitive, arrays, node.params, spec)
        elif node.constant is not None:
            values[node] = node.constant
        assert (values[node].shape, values[node].dtype) == (node.shape, node.dtype)
    return [values[x] for x in graph.outputs], {v: values[x] for v, x in graph.writes.items()}


def in_lock_step(runs):
    received = [None] * len(runs)
    while True:
        calls, results = [], []
        for run, value in zip(runs, received, strict=True):
            try:
                calls.append(run.send(value))
            except StopIteration as stop:
                results.append(stop.value)
        if results:
            assert not calls, "some ranks have ended while others wait"
            return results
        received = []
        for rank, (node, _) in enumerate(calls):
            group = node.params["channel"].ranks
            for peer, _ in (calls[member] for member in group):
                assert (peer.primitive, peer.params["channel"].ranks) == (node.primitive, group)
            sent = np.stack([calls[member][1] for member in group])
            received.append(RECEIVED[node.primitive.name](sent, group.index(rank)))


def start(share, arrays):
    rank, wholes = share.parallel.rank, {part: whole for whole, part in share.parts.items()}

    def state(variable):
        if variable not in wholes:
            return variable.asnumpy()
        return wholes[variable].asnumpy()[variable.layout.slices(wholes[variable].shape, rank)]

    handed = [
        x[Sharding.by_rows(x.shape, share.parallel.devices).slices(x.shape, rank)]
        if place in share.own_rows
        else x
        for place, x in enumerate(arrays)
    ]
    inputs = [x[key] for x, key in zip(handed, share.input_keys, strict=True)]
    # Simplified as a back end would, which drops all that an empty part makes useless.
    return interpret(simplify(share.graph), inputs, state)


def assert_sharded_equals_whole(function, *arrays, tolerance=None, floor=0.0, **settings):
    """Compares each rank's outputs and new state with one device's. Returns the ranks' graphs.

    Differences below `floor` pass, for results that are zero but for rounding.
    """

    def compare(found, expected):
        if not (floor and found.dtype == np.float32 and np.abs(found - expected).max() < floor):
            assert_close(found, expected, tolerance)

    specs = [Spec(array.shape, array.dtype) for array in arrays]
    whole = interpret(graph_of(function, *specs), arrays, lambda variable: variable.asnumpy())
    ((outputs, writes),) = in_lock_step([whole])
    shares = [share_of(function, *specs, rank=r, **settings) for r in range(settings["device_num"])]
    results = in_lock_step([start(share, arrays) for share in shares])
    for rank, (share, (found, written)) in enumerate(zip(shares, results, strict=True)):
        assert len(found) == len(outputs) + bool(share.collectives)
        for pair in zip(found, outputs, strict=False):
            compare(*pair)
        for variable, expected in writes.items():
            part = share.parts.get(variable)
            key = ... if part is None else part.layout.slices(variable.shape, rank)
            compare(written[variable if part is None else part], expected[key])
    return shares


def kinds(share):
    return [collective.kind for collective in share.collectives]


def slices(share):
    return {each.name: each.slices for each in share.tensors if each.role == "variable"}
