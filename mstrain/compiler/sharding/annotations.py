"""Annotations that ask for a sharding and change no value. Propagation removes them."""

from __future__ import annotations

from typing import Any

from mstrain.core.control.recomputation import barrier
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import Array
from mstrain.core.graph import Node
from mstrain.core.shapes import Shape, Spec
from mstrain.core.sharding_rules import Labels, Part
from mstrain.core.tensor import Tensor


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
    return node.inputs[:1] if node.primitive in (reshard_like, barrier) else node.inputs


def labels_of(node: Node) -> Labels:
    assert node.primitive is not None
    return node.primitive.labels(node.shape, *(x.shape for x in operands(node)), **node.params)


reshard = Reshard("reshard")
reshard_like = ReshardLike("reshard_like")
