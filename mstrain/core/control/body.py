"""Trace the body of a loop, inside the trace of the code around it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mstrain.core import primitives
from mstrain.core.autodiff import InnerTape
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import FLOATS
from mstrain.core.graph import Node
from mstrain.core.parameter import Parameter
from mstrain.core.scope import scope
from mstrain.core.shapes import Spec
from mstrain.core.tensor import Tensor
from mstrain.core.tracing import Trace


class BodyTape(InnerTape):
    def __init__(self) -> None:
        super().__init__(scope.tapes)
        self.originals: dict[Tensor, Tensor] = {}
        """For each copy that has no node of its own, the tensor that outer tapes know."""

    def add_source(self, leaf: Tensor) -> None:
        if leaf.dtype in FLOATS:
            self._dependent.add(leaf)

    def record(
        self,
        primitive: Primitive,
        inputs: tuple[Tensor, ...],
        params: dict[str, Any],
        result: Tensor,
    ) -> None:
        if inputs and result.node is inputs[0].node:
            self.originals[result] = self.originals.get(inputs[0], inputs[0])
        super().record(primitive, inputs, params, result)


class Body(Trace):
    """Tensors from outside become leaves, and so do variables. It can be opened again and again."""

    def __init__(self) -> None:
        super().__init__()
        assert scope.trace is not None
        self.outer = scope.trace
        self.tape = BodyTape()
        self.is_differentiated = bool(scope.tapes)
        self.arguments: list[Tensor] = []
        """The leaves of the carries, and then those of the scanned rows."""
        self.captured: dict[Node, Tensor] = {}
        """The outer tensor for which each other leaf stands."""
        self.variables: dict[Parameter, Tensor] = {}
        """Each variable's value at the start of a turn."""
        self._leaves: dict[Tensor, Node] = {}

    @contextmanager
    def open(self) -> Iterator[None]:
        tapes = (self.tape,) if self.is_differentiated else ()
        hook = scope.hook and scope.hook.in_subgraph()
        with scope.changed(trace=self, tapes=tapes, hook=hook, journals=(), strategy_devices=0):
            yield
        self.outer.has_custom_gradient |= self.has_custom_gradient

    def leaf(self, spec: Spec) -> Tensor:
        return Tensor.wrap(self._add(Node(*spec)))

    def argument(self, given: Tensor, scanned: bool = False) -> Tensor:
        """Make the leaf for a carry that starts as `given`, or for a row of it."""
        leaf = self.leaf(Spec(given.shape[scanned:], given.dtype))
        leaf.is_feature = given.is_feature
        self.tape.add_source(leaf)
        self.arguments.append(leaf)
        return leaf

    @property
    def is_empty(self) -> bool:
        """Whether the code has computed nothing, touched no variable and changed no gradient."""
        return not (self.graph.nodes or self.tape.sources)

    def read(self, variable: Parameter) -> Tensor:
        if variable not in self.variables:
            outside, leaf = self.outer.read(variable), self.leaf(variable.spec)
            self._variables[variable] = self.variables[variable] = leaf
            self.captured[self.node_of(leaf)] = outside
            self.tape.record(primitives.identity, (outside,), {}, leaf)
        return self._variables[variable]

    def write(self, variable: Parameter, value: Tensor) -> None:
        self.read(variable)
        super().write(variable, self.append(primitives.stop_gradient, [value], {}, value.spec))

    def node_of(self, tensor: Tensor) -> Node:
        if tensor.node is None or tensor.node in self._members:
            return super().node_of(tensor)
        node, tensor = tensor.node, self.tape.originals.get(tensor, tensor)
        if tensor._made_in is self:  # a copy, which an item assignment may yet change
            tensor = Tensor.wrap(node)
        if tensor not in self._leaves:
            self.outer.node_of(tensor)
            self._leaves[tensor] = self._add(Node(*tensor.spec))
            self.captured[self._leaves[tensor]] = tensor
        return self._leaves[tensor]
