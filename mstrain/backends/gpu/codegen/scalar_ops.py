"""The GPU's code generation table for the kernel IR's scalar operations and dtypes.

In registers a 16-bit float is a float that holds a value of its dtype. Operands are names or
literals, so a template may repeat them.
"""

from __future__ import annotations

from math import isfinite, isnan

import numpy as np

from mstrain.core.dtypes import (
    FLOATS,
    HALVES,
    INTEGERS,
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint32,
    widened,
)

TYPES = {
    bool_: "bool",
    uint8: "unsigned char",
    uint32: "unsigned",
    int8: "signed char",
    int16: "short",
    int32: "int",
    int64: "long long",
    float16: "__half",
    bfloat16: "__nv_bfloat16",
    float32: "float",
    float64: "double",
}
HEADERS = {float16: "cuda_fp16.h", bfloat16: "cuda_bf16.h"}

_WIDEN = {float16: "__half2float", bfloat16: "__bfloat162float"}
_NARROW = {float16: "__float2half_rn", bfloat16: "__float2bfloat16_rn"}
_UNSIGNED = {int32: "unsigned", int64: "unsigned long long"}

# {f} is the suffix of single precision. {u} makes an integer unsigned, so that it wraps around.
_OPERATIONS = {
    "neg": "-{u}{0}",
    "add": "{u}{0} + {u}{1}",
    "sub": "{u}{0} - {u}{1}",
    "mul": "{u}{0} * {u}{1}",
    "relu": "{0} < 0 ? 0 : {0}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "where": "{0} ? {1} : {2}",
}
_ON_FLOATS = _OPERATIONS | {
    **{name: name + "{f}({0})" for name in ("floor", "sqrt", "exp", "log", "log1p")},
    **{name: name + "{f}({0})" for name in ("sin", "cos", "tanh")},
    "absolute": "fabs{f}({0})",
    "sigmoid": "1 / (1 + exp{f}(-{0}))",
    "div": "{0} / {1}",
    "power": "pow{f}({0}, {1})",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "c_fmod": "fmod{f}({0}, {1})",
}
_ON_INTEGERS = _OPERATIONS | {
    "absolute": "{0} < 0 ? -{u}{0} : {u}{0}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "c_div": "{0} / {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "c_shift": "{0} >> {1}",
}


def register_type(dtype: DType) -> str:
    return TYPES[widened(dtype)]


def from_memory(stored: str, dtype: DType) -> str:
    return f"{_WIDEN[dtype]}({stored})" if dtype in HALVES else stored


def to_memory(value: str, dtype: DType) -> str:
    return f"{_NARROW[dtype]}({value})" if dtype in HALVES else value


def rounded(value: str, dtype: DType) -> str:
    """The nearest value of `dtype`, as registers hold it."""
    return from_memory(to_memory(value, dtype), dtype)


def literal(number: float, dtype: DType) -> str:
    if dtype not in FLOATS:
        if dtype in _UNSIGNED and number == np.iinfo(dtype).min:  # C has no such literal
            return f"({literal(number + 1, dtype)} - 1)"
        text = str(int(number)) + {uint32: "u", int64: "LL"}.get(dtype, "")
    elif isfinite(number):
        text = repr(float(number)) if dtype == float64 else str(np.float32(number)) + "f"
    else:
        bits = "0x7fc00000" if isnan(number) else "0x7f800000"
        text = f"{'-' * (number < 0)}{'(double)' * (dtype == float64)}__int_as_float({bits})"
    return f"({text})" if text[0] in "-(" else text


def operation(op: str, dtype: DType, *operands: str, in_range: bool = False) -> str:
    """Return the C expression. `in_range` promises that an integer result does not overflow."""
    template = (_ON_FLOATS if dtype in FLOATS else _ON_INTEGERS)[op]
    unsigned = f"({_UNSIGNED[dtype]})" if dtype in _UNSIGNED and not in_range else ""
    return template.format(*operands, f="" if dtype == float64 else "f", u=unsigned)


def cast(value: str, source: DType, dtype: DType) -> str:
    """Convert between dtypes. The caller rounds the result if it is a 16-bit float."""
    converted = f"({register_type(dtype)}){value}"
    if source not in FLOATS or dtype not in INTEGERS:
        return converted
    limits = np.iinfo(dtype)
    low, high = literal(limits.min, dtype), literal(limits.max, dtype)
    saturated = f"{value} <= {low} ? {low} : {value} >= {high} ? {high} : {converted}"
    return f"{value} != {value} ? 0 : {saturated}"
