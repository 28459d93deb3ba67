"""Tensors made from a shape and a rule."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from mstrain.core import Tensor, float32, int32, int64, primitives
from mstrain.core.dtypes import INTEGERS, promote
from mstrain.core.shapes import axis_of
from mstrain.core.tensor import Operand
from mstrain.errors import ShapeError

__all__ = [
    "arange",
    "eye",
    "fill",
    "full",
    "full_like",
    "linspace",
    "one_hot",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]

Size: TypeAlias = int | Sequence[int] | Tensor


def full(size: Size, fill_value: Operand, *, dtype: Any = None) -> Tensor:
    size = size.tolist() if isinstance(size, Tensor) else size
    return Tensor(fill_value, dtype).broadcast_to(size if isinstance(size, Sequence) else (size,))


def zeros(size: Size, dtype: Any = None) -> Tensor:
    return full(size, 0.0, dtype=dtype)


def ones(shape: Size, dtype: Any = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype)


def full_like(input: Tensor, fill_value: Operand, *, dtype: Any = None) -> Tensor:
    return full(input.shape, fill_value, dtype=input.dtype if dtype is None else dtype)


def zeros_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    return full_like(input, 0, dtype=dtype)


def ones_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    return full_like(input, 1, dtype=dtype)


def arange(
    start: float = 0, end: float | None = None, step: float = 1, *, dtype: Any = None
) -> Tensor:
    """From `start` to just before `end`, as int64 or, if any argument is a float, float32."""
    values = np.arange(0, start, step) if end is None else np.arange(start, end, step)
    natural = int64 if values.dtype in INTEGERS else float32
    return Tensor(values, natural if dtype is None else dtype)


def linspace(start: float, end: float, steps: int) -> Tensor:
    return Tensor(np.linspace(start, end, steps), float32)


def eye(n: int, m: int | None = None, dtype: Any = None) -> Tensor:
    diagonal = marks(primitives.iota(size=n, dtype=int32), n if m is None else m, axis=1)
    return diagonal.astype(float32 if dtype is None else dtype)


def one_hot(
    indices: Tensor, depth: int, on_value: Operand = 1, off_value: Operand = 0, axis: int = -1
) -> Tensor:
    """A new axis of `depth` with `on_value` at each index. An index outside it marks nothing."""
    return primitives.where(marks(indices, depth, axis), on_value, off_value)


def marks(indices: Tensor, depth: int, axis: int) -> Tensor:
    """A new axis of `depth` booleans, true at each index."""
    indices = as_indices(indices)
    axis = axis_of(axis, indices.ndim + 1)
    positions = primitives.iota(size=depth, dtype=indices.dtype)
    return positions.reshape(depth, *(1,) * (indices.ndim - axis)) == indices.expand_dims(axis)


def as_indices(tensor: Tensor) -> Tensor:
    """Convert integers to a dtype that can hold -1 and the size of any axis."""
    if tensor.dtype not in INTEGERS:
        raise ShapeError(f"indices must be integers, not {tensor.dtype}; convert them with astype")
    return tensor.astype(promote(tensor.dtype, int32))


def fill(type: Any, shape: Size, value: Operand) -> Tensor:
    return full(shape, value, dtype=type)
