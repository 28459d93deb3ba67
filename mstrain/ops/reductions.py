"""Sums, extremes and statistics along axes. The argument names vary as MindSpore's do."""

import builtins
from math import inf
from typing import Any

from mstrain.core import Tensor, primitives
from mstrain.core.dispatch import as_float
from mstrain.core.dtypes import FLOATS, int64
from mstrain.core.precision import composite
from mstrain.core.shapes import Axes, axis_of
from mstrain.ops.arguments import positive
from mstrain.ops.elementwise import isfinite

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "cumsum",
    "logsumexp",
    "max",
    "mean",
    "min",
    "std",
    "sum",
    "var",
    "vector_norm",
]


def sum(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return Tensor(input, dtype).sum(dim, keepdim)


def mean(x: Tensor, axis: Axes = None, keep_dims: bool = False) -> Tensor:
    return x.mean(axis, keep_dims)


def var(input: Tensor, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return input.var(axis, ddof, keepdims)


def std(input: Tensor, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return input.std(axis, ddof, keepdims)


def amax(input: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return input.max(axis=axis, keepdims=keepdims)


def amin(input: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return input.min(axis=axis, keepdims=keepdims)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return input.argmax(dim, keepdim)


def argmin(input: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return input.argmin(axis, keepdims)


def max(input: Tensor, axis: int | None = None, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The first largest element, which takes the whole gradient, and its position."""
    values = primitives.reduce_max.over(input, axis, keepdims, first_wins=True)
    return values, input.argmax(axis, keepdims)


def min(input: Tensor, axis: int | None = None, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The first smallest element, which takes the whole gradient, and its position."""
    values = primitives.reduce_min.over(input, axis, keepdims, first_wins=True)
    return values, input.argmin(axis, keepdims)


def any(input: Tensor, axis: Axes = None, keep_dims: bool = False) -> Tensor:
    return input.any(axis, keep_dims)


def all(input: Tensor, axis: Axes = None, keep_dims: bool = False) -> Tensor:
    return input.all(axis, keep_dims)


@composite
def logsumexp(input: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    input = as_float(input)
    largest = input.max(dim, keepdims=True)
    shift = primitives.stop_gradient(primitives.where(isfinite(largest), largest, 0))
    result = (input - shift).exp().sum(dim, keepdims=True).log() + shift
    return result if keepdim else result.squeeze(dim)


@composite
def vector_norm(x: Tensor, ord: float = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """sum(|x| ** ord) ** (1 / ord). At the zero vector the gradient is zero."""
    x = as_float(x)
    if ord == inf:
        return abs(x).max(axis=axis, keepdims=keepdims)
    total = (x * x if ord == 2 else abs(x) ** positive("ord", ord)).sum(axis, keepdims)
    safe = primitives.where(total == 0, 1, total)
    return primitives.where(total == 0, 0, safe.sqrt() if ord == 2 else safe ** (1 / ord))


@composite
def cumsum(x: Tensor, axis: int) -> Tensor:
    """Running totals, in log2(size) shifted additions."""
    axis = axis_of(axis, x.ndim)
    totals = x if x.dtype in FLOATS else x.astype(int64)
    for doubling in range(builtins.max(x.shape[axis] - 1, 0).bit_length()):
        shift = 2**doubling
        totals = totals + primitives.pad.along(totals, axis, shift, -shift)
    return totals
