"""Matrix products of any rank and orientation, written as einsum equations."""

from __future__ import annotations

from functools import cache
from math import prod
from string import ascii_uppercase
from typing import Any, NamedTuple

from mstrain.core.dispatch import Primitive, as_tensor, promoted
from mstrain.core.dtypes import Array, bool_
from mstrain.core.shapes import Shape, Spec, broadcast_shapes
from mstrain.core.sharding_rules import Labels
from mstrain.core.tensor import Operand, Tensor
from mstrain.errors import ShapeError

__all__ = ["Contract", "Equation", "contract", "matmul"]


class Equation(NamedTuple):
    """One label an axis. Each label stands in at least two of the three parts, once in each."""

    left: str
    right: str
    result: str

    @staticmethod
    @cache
    def parse(text: str) -> Equation:
        equation = Equation(*text.replace("->", ",").split(","))
        labels = "".join(equation)
        if any(len(set(part)) < len(part) for part in equation) or any(
            labels.count(label) < 2 for label in labels
        ):
            raise ShapeError(f"{text!r} is not a product of two tensors")
        return equation

    @property
    def batch(self) -> str:
        return "".join(label for label in self.result if label in self.left and label in self.right)

    @property
    def rows(self) -> str:
        return "".join(label for label in self.result if label not in self.right)

    @property
    def columns(self) -> str:
        return "".join(label for label in self.result if label not in self.left)

    @property
    def summed(self) -> str:
        return "".join(label for label in self.left if label not in self.result)

    def sizes(self, left: Shape, right: Shape) -> dict[str, int]:
        if (len(left), len(right)) != (len(self.left), len(self.right)):
            raise ShapeError(f"shapes {left} and {right} do not have the axes of {self}")
        sizes = dict(zip(self.left, left, strict=True))
        for label, size in zip(self.right, right, strict=True):
            if sizes.setdefault(label, size) != size:
                raise ShapeError(
                    f"shapes {left} and {right} cannot be multiplied: {sizes[label]} is not {size}"
                )
        return sizes

    def __str__(self) -> str:
        return f"{self.left},{self.right}->{self.result}"


class Contract(Primitive):
    """Multiplies two tensors and sums over the labels that the result lacks: "mk,nk->mn"."""

    makes_features = True

    def __call__(self, *inputs: Operand, **params: Any) -> Tensor:
        return self.apply(promoted(self.name, *inputs), params)

    def infer(self, left: Tensor, right: Tensor, *, equation: str) -> Spec:
        if left.dtype == bool_:
            raise ShapeError("bool tensors are not accepted; convert them with astype")
        labels = Equation.parse(equation)
        sizes = labels.sizes(left.shape, right.shape)
        return Spec(tuple(sizes[label] for label in labels.result), left.dtype)

    def reference(self, left: Array, right: Array, *, equation: str) -> Array:
        labels = Equation.parse(equation)
        sizes = labels.sizes(left.shape, right.shape)

        def grouped(array: Array, own: str, *groups: str) -> Array:
            array = array.transpose([own.index(label) for label in "".join(groups)])
            return array.reshape([prod(sizes[label] for label in group) for group in groups])

        batch, rows, columns, summed = _label_groups(labels)
        product: Array = grouped(left, labels.left, batch, rows, summed) @ grouped(
            right, labels.right, batch, summed, columns
        )
        order = batch + rows + columns
        product = product.reshape([sizes[label] for label in order])
        return product.transpose([order.index(label) for label in labels.result])

    def gradient(
        self, position: int, grad: Tensor, _: Tensor, left: Tensor, right: Tensor, *, equation: str
    ) -> Tensor:
        labels = Equation.parse(equation)
        if position == 0:
            return self(grad, right, equation=f"{labels.result},{labels.right}->{labels.left}")
        return self(left, grad, equation=f"{labels.left},{labels.result}->{labels.right}")

    def labels(self, result: Shape, /, *inputs: Shape, **params: Any) -> Labels:
        equation = Equation.parse(params["equation"])
        return Labels((equation.left, equation.right), equation.result)


@cache
def _label_groups(labels: Equation) -> tuple[str, str, str, str]:
    return labels.batch, labels.rows, labels.columns, labels.summed


def matmul(first: Operand, second: Operand) -> Tensor:
    """NumPy's matmul: the last two axes multiply, the others broadcast, vectors are allowed."""
    left, right = as_tensor(first), as_tensor(second)
    if not (left.ndim and right.ndim):
        raise ShapeError(f"matmul: shapes {left.shape} and {right.shape} include a scalar")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    names = ascii_uppercase[: len(batch)]

    def labelled(x: Tensor, matrix: str) -> tuple[Tensor, str]:
        # An axis that broadcasts is dropped, so the operand is not repeated along it.
        leading = range(-len(x.shape[:-2]), 0)
        kept = [axis for axis in leading if x.shape[axis - 2] == batch[axis]]
        labels = "".join(names[axis] for axis in kept) + (matrix if x.ndim > 1 else "k")
        return x.reshape(*(batch[axis] for axis in kept), *x.shape[-2:]), labels

    result = names + "m" * (left.ndim > 1) + "n" * (right.ndim > 1)
    (left, left_labels), (right, right_labels) = labelled(left, "mk"), labelled(right, "kn")
    return contract(left, right, equation=f"{left_labels},{right_labels}->{result}")


contract = Contract("contract")
