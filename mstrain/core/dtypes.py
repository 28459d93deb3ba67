"""The element types, which are NumPy's, and how they combine."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mstrain.errors import UsageError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

bool_: DType = np.dtype(np.bool_)
uint8: DType = np.dtype(np.uint8)
uint32: DType = np.dtype(np.uint32)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

HALVES = frozenset({float16, bfloat16})
FLOATS = HALVES | {float32, float64}
INTEGERS = frozenset({uint8, uint32, int8, int16, int32, int64})
SUPPORTED = FLOATS | INTEGERS | {bool_}


def as_dtype(description: Any) -> DType:
    """The supported dtype that a name, a NumPy type or a dtype stands for."""
    try:
        dtype: DType | None = np.dtype(description)
    except TypeError:
        dtype = None
    if description is None or dtype is None or dtype not in SUPPORTED:  # NumPy's None is float64
        names = ", ".join(sorted(supported.name for supported in SUPPORTED))
        raise UsageError(f"{description} is not a tensor dtype; use one of {names}")
    return dtype


def widened(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are computed and accumulated."""
    return float32 if dtype in HALVES else dtype


@cache
def promote(first: DType, second: DType) -> DType:
    """The dtype in which two tensors combine. Unlike in NumPy, an integer never widens a float."""
    if first == second:
        return first
    if (first in FLOATS) != (second in FLOATS):
        return first if first in FLOATS else second
    return np.promote_types(widened(first), widened(second))


def promote_with_number(dtype: DType, number: bool | int | float) -> DType:
    """A Python number takes the tensor's dtype, unless that is of a lower kind."""
    if dtype in FLOATS or isinstance(number, bool):
        return dtype
    if isinstance(number, float):
        return float32
    return int64 if dtype == bool_ else dtype
