"""Annotations that ask for a sharding and change no value. Propagation removes them."""

from __future__ import annotations

from typing import Any

from mstrain.compiler.graph.loops import BatchAxes
from mstrain.core.control.loop import Loop, loop_result, run_loop
from mstrain.core.control.recomputation import barrier
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import Array
from mstrain.core.graph import Node
from mstrain.core.shapes import Shape, Spec
from mstrain.core.sharding_rules import Labels, Part, Term
from mstrain.core.tensor import Tensor

SAMPLES = "samples"
"""The label of a loop's batch."""


class Mark(Primitive):
    has_kernels = False

    def infer(self, x: Tensor, *_: Tensor, **__: Any) -> Spec:
        return x.spec

    def reference(self, x: Array, *_: Array, **__: Any) -> Array:
        return x

    def labels(self, result: Shape, /, *inputs: Shape, **params: Any) -> Labels:
        return Labels([range(len(result))], range(len(result)))

    def on_part(self, part: Part, /, *inputs: Tensor, **params: Any) -> Tensor:
        return inputs[0]


class Reshard(Mark):
    """The input in the given `layout`."""

    def gradient(self, _: int, grad: Tensor, *__: Tensor, **___: Any) -> Tensor:
        return grad


class ReshardLike(Mark):
    """The first input in the layout of the second, whose values are not read."""

    def gradient(
        self, position: int, grad: Tensor, _: Tensor, x: Tensor, like: Tensor
    ) -> Tensor | None:
        return self(grad, like) if position == 0 else None


def operands(node: Node) -> tuple[Node, ...]:
    """The inputs whose values the node reads."""
    if node.primitive is loop_result:  # it is cut as its loop is
        return ()
    return node.inputs[:1] if node.primitive in (reshard_like, barrier) else node.inputs


def labels_of(node: Node) -> Labels:
    assert node.primitive is not None
    if node.primitive is run_loop:
        loop = node.params["loop"]
        leaves = enumerate(zip(node.inputs, loop.body.inputs, strict=True))
        scanned = range(loop.carries, loop.carries + loop.scanned)
        return Labels([_term(loop, x, leaf, n in scanned) for n, (x, leaf) in leaves], ())
    if node.primitive is loop_result:
        loop, index = node.inputs[0].params["loop"], node.params["index"]
        return Labels([], _term(loop, node, loop.body.outputs[index], index >= loop.carries))
    return node.primitive.labels(node.shape, *(x.shape for x in operands(node)), **node.params)


def _term(loop: Loop, outer: Node, inner: Node, is_stack: bool) -> Term:
    """A loop can be cut along its batch, if its body keeps the samples apart."""
    batch = BatchAxes.of(loop)
    axis = int(is_stack) if batch and inner in batch.axes else None
    return [SAMPLES if each == axis else None for each in range(len(outer.shape))]


reshard = Reshard("reshard")
reshard_like = ReshardLike("reshard_like")
