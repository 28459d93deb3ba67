"""Turn a user's shard strategy into layouts, and refuse one that cannot be followed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mstrain.compiler.sharding.annotations import labels_of, operands, reshard, reshard_like
from mstrain.compiler.sharding.placement import Cut, MeshAxis, Sharding, mesh_axes, rank_count
from mstrain.core import Parameter, Tensor
from mstrain.core.dispatch import record
from mstrain.core.graph import Node
from mstrain.core.scope import scope, user_line
from mstrain.core.sharding_rules import Label
from mstrain.errors import UsageError

Strategy: TypeAlias = tuple[tuple[int, ...], ...]
"""For each input, into how many slices each of its axes is cut."""


def as_strategy(given: Any, subject: str) -> Strategy | None:
    """The strategy as tuples, checked as far as that is possible without the inputs."""
    if given is None:
        return None
    nested = isinstance(given, tuple | list) and all(isinstance(x, tuple | list) for x in given)
    if not (nested and given and all(_is_count(n) for counts in given for n in counts)):
        raise UsageError(
            f"{subject} cannot be sharded by {given!r}; give one list for each input, with each"
            " axis's number of slices from 1 up, such as [[2, 1], [2, 1]]"
        )
    return tuple(tuple(map(int, counts)) for counts in given)


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


class Axis(NamedTuple):
    position: int
    """The tensor's index in the strategy."""
    number: int


class ShardedCall:
    """One traced call that has a strategy. Call the function on `inputs`, and then `close`.

    The strategy covers the inputs and then any number of the `parameters`, in order.
    """

    def __init__(
        self,
        subject: str,
        strategy: Strategy,
        inputs: Sequence[Tensor],
        parameters: Sequence[Parameter] = (),
    ) -> None:
        assert scope.trace is not None
        self._subject, self._strategy = subject, strategy
        self._tensors = [*inputs, *parameters][: len(strategy)]
        if not len(inputs) <= len(strategy) <= len(inputs) + len(parameters):
            names = ", ".join(repr(each.name) for each in parameters)
            raise self._error(
                f"has {len(strategy)} lists; give one for each of the {len(inputs)} inputs"
                + (f", and then, if you like, for {names}" if parameters else "")
            )
        for position in range(len(strategy)):
            self._check_sizes(position)
        marked = [reshard(tensor, layout=None) for tensor in self._tensors]
        self.inputs = marked[: len(inputs)]
        self._marks = list(map(scope.trace.node_of, marked))
        self._nodes = scope.trace.graph.nodes
        self._start = len(self._nodes)
        self._leaders: dict[Axis, Axis] = {}
        self._company = [self._axes(position) for position in range(len(strategy))]

    def close(self) -> None:
        """Give the marks their layouts, now that the trace shows which axes belong together."""
        body = self._nodes[self._start :]
        stand_ins = {mark.inputs[0]: mark for mark in self._marks[len(self.inputs) :]}
        for node in body:
            node.inputs = tuple(stand_ins.get(x, x) for x in node.inputs)
        self._join_single_rows()
        self._follow(body)
        chosen = self._mesh_axes()
        for position, mark in enumerate(self._marks):
            mesh = (chosen[self._leader(axis)] for axis in self._axes(position))
            mark.params = {"layout": Sharding(tuple(map(Cut.of, mesh, mark.shape)))}

    @staticmethod
    def output(result: Tensor) -> Tensor:
        """Annotate the result, so that its gradient comes back in the result's own sharding."""
        if result.node is None:
            return result
        return record(reshard_like, (result, result), {}, result.detached())

    def _check_sizes(self, position: int) -> None:
        tensor, counts = self._tensors[position], self._strategy[position]
        if len(counts) != tensor.ndim:
            raise self._error(
                f"has {len(counts)} numbers for {self._name(position)}, whose shape is"
                f" {tensor.shape}; give one for each axis"
            )
        for number, (count, size) in enumerate(zip(counts, tensor.shape, strict=True)):
            is_batch = number == 0 and not isinstance(tensor, Parameter)
            if size % count and not is_batch:
                raise self._error(
                    f"cuts axis {number} of {self._name(position)} into {count}, which does not"
                    f" divide its {size} elements; only the batch may be cut unevenly"
                )

    def _join_single_rows(self) -> None:
        """Join the axes of a batch of one row, which look like broadcast axes and have no label."""
        batches = [Axis(n, 0) for n, x in enumerate(self.inputs) if x.shape[:1] == (1,)]
        cut = [axis for axis in batches if self._count(axis) > 1]
        for axis in cut[1:]:
            self._join(cut[0], axis)

    def _follow(self, body: Iterable[Node]) -> None:
        """Carry the marked axes along the labels, and join those that meet under one."""
        carried: dict[Node, Sequence[Axis | None]] = {
            mark: self._axes(position) for position, mark in enumerate(self._marks)
        }
        for node in body:
            if node.primitive is reshard or carried.keys().isdisjoint(operands(node)):
                continue
            labels = labels_of(node)
            found: dict[Label | None, Axis] = {}
            for operand, term in zip(operands(node), labels.inputs, strict=True):
                for label, axis in zip(term, carried.get(operand, ()), strict=False):
                    if label is not None and axis is not None:
                        self._join(found.setdefault(label, axis), axis)
            self._company.append(list(found.values()))
            carried[node] = [found.get(label) for label in labels.result]

    def _join(self, first: Axis, second: Axis) -> None:
        leaders = {self._leader(first), self._leader(second)}
        tensors = (self._axes(position) for position in range(len(self._marks)))
        if any(leaders <= set(map(self._leader, axes)) for axes in tensors):
            return  # joined already, or two axes of one tensor, as in x + dense(x)
        if self._count(first) != self._count(second):
            raise self._error(
                f"cuts axis {first.number} of {self._name(first.position)} into"
                f" {self._count(first)} but axis {second.number} of {self._name(second.position)}"
                f" into {self._count(second)}; they run side by side, so give them one number"
            )
        self._leaders[max(leaders)] = min(leaders)

    def _mesh_axes(self) -> dict[Axis, list[MeshAxis]]:
        """Assign mesh axes to each group of axes. Groups in one operation get different ones."""
        neighbours: defaultdict[Axis, set[Axis]] = defaultdict(set)
        for axes in self._company:
            for leader in (leaders := set(map(self._leader, axes))):
                neighbours[leader] |= leaders
        chosen: dict[Axis, list[MeshAxis]] = {}
        for leader in sorted(neighbours):
            taken = {axis for other in neighbours[leader] for axis in chosen.get(other, ())}
            own = chosen[leader] = []
            for axis in mesh_axes(scope.strategy_devices):
                if axis not in taken and self._count(leader) % rank_count([*own, axis]) == 0:
                    own.append(axis)
            if rank_count(own) != self._count(leader):
                raise self._error(
                    f"needs a multiple of {rank_count(taken) * self._count(leader)} devices, but"
                    f" device_num is {scope.strategy_devices}"
                )
        return chosen

    def _axes(self, position: int) -> list[Axis]:
        return [Axis(position, number) for number in range(self._tensors[position].ndim)]

    def _leader(self, axis: Axis) -> Axis:
        while axis in self._leaders:
            axis = self._leaders[axis]
        return axis

    def _count(self, axis: Axis) -> int:
        return self._strategy[axis.position][axis.number]

    def _name(self, position: int) -> str:
        tensor = self._tensors[position]
        return repr(tensor.name) if isinstance(tensor, Parameter) else f"input {position}"

    def _error(self, complaint: str) -> UsageError:
        strategy = list(map(list, self._strategy))
        source = scope.origin.source or user_line()
        return UsageError(f"{source}: the strategy {strategy} of {self._subject} {complaint}")
