"""Products of bfloat16 on processors that multiply two pairs of them in each 32-bit lane.

Both operands are first packed two to a word along a summed axis. The tiled matmul then moves
words as if they were float32, over half of K.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mstrain.compiler.graph.row_masks import MaskedContract
from mstrain.core import primitives as p
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import Array, bfloat16, float32, uint32
from mstrain.core.primitives import Equation
from mstrain.core.shapes import Spec, with_size
from mstrain.core.tensor import Tensor

FEWEST_USES = 32
"""Packing pays only if each element is used this often, and each sum has this many terms."""


class Pair(Primitive):
    """The first value in the low half of a word, and the second in the high half."""

    has_kernels = False

    def infer(self, low: Tensor, high: Tensor) -> Spec:
        return Spec(low.shape, uint32)

    def reference(self, low: Array, high: Array) -> Array:
        return np.stack([low, high], -1).astype(bfloat16).view(uint32)[..., 0]


class WideningContract(MaskedContract):
    """A float32 product, of factors that may be stored in any narrower form."""

    def infer(self, left: Tensor, right: Tensor, *_: Tensor, equation: str, mask: str = "") -> Spec:
        return Spec(super().infer(left, right, equation=equation).shape, float32)


class PairedContract(WideningContract):
    def reference(self, left: Array, right: Array, *_: Array, equation: str, **__: Any) -> Array:
        labels = Equation.parse(equation)
        halves = (x[..., None].view(bfloat16).astype(float32) for x in (left, right))
        return super().reference(
            *halves, equation=f"{labels.left}.,{labels.right}.->{labels.result}"
        )


pair, paired_contract = Pair("pair"), PairedContract("paired_contract")
widening_contract = WideningContract("contract")


def contract(lanes: int, left: Tensor, right: Tensor, *flags: Tensor, **params: str) -> Tensor:
    labels = Equation.parse(params["equation"])
    along = max(labels.summed[::-1], key=labels.sizes(left.shape, right.shape).__getitem__)
    left = _paired(left, labels.left.index(along), lanes)
    right = _paired(right, labels.right.index(along), lanes)
    if along in params.get("mask", ""):
        flags, params = (), {"equation": str(labels)}
    return paired_contract.apply((left, right, *flags), params).astype(bfloat16)


def _paired(x: Tensor, axis: int, lanes: int) -> Tensor:
    """Pair elements that lie a vector apart, or half the axis, so that both load as vectors."""
    x = p.pad.along(x, axis, 0, x.shape[axis] % 2)
    half = x.shape[axis] // 2
    runs = x.reshape(with_size(x.shape, axis, -1, 2, half if half % lanes else lanes))
    low, high = (runs[(slice(None),) * (axis + 1) + (n,)] for n in range(2))
    return pair(low, high).reshape(with_size(x.shape, axis, half))
