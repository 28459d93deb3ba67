"""The elementwise primitives and the reductions, in ONNX's operators.

A rule takes the writer, the operands and the primitive's parameters, and names its result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from mstrain.core.dtypes import FLOATS, INTEGERS, DType, bool_, float64, int64
from mstrain.interchange.onnx.writer import Value, Writer, carrier

Rule: TypeAlias = Callable[..., str]


def as_numbers(emit: Writer, x: Value) -> Value:
    return Value(emit.cast(x.name, int64), x.shape, int64) if x.dtype == bool_ else x


def on_numbers(rule: Rule, gives_bool: bool = False) -> Rule:
    """The rule for booleans too, which its operators do not take."""

    def converting(emit: Writer, *operands: Value, **params: Any) -> str:
        result = rule(emit, *(as_numbers(emit, x) for x in operands), **params)
        return emit.cast(result, bool_) if operands[0].dtype == bool_ and not gives_bool else result

    return converting


def wrapping(rule: Rule) -> Rule:
    """The rule with a narrow integer's overflow, which its wide carrier would not have."""

    def wrapped(emit: Writer, *operands: Value, **params: Any) -> str:
        return narrowed(emit, rule(emit, *operands, **params), operands[0].dtype)

    return wrapped


def narrowed(emit: Writer, name: str, dtype: DType) -> str:
    return emit.cast(emit.cast(name, dtype), int64) if dtype in INTEGERS - {int64} else name


def _plain(operator: str) -> Rule:
    return lambda emit, *operands: emit(operator, *(x.name for x in operands))


def _bitwise(operator: str) -> Rule:
    return lambda emit, a, b: emit(
        operator if a.dtype == bool_ else f"Bitwise{operator}", a.name, b.name
    )


def _cast(emit: Writer, x: Value, *, dtype: DType) -> str:
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        same = carrier(x.dtype) == carrier(dtype)
        return narrowed(emit, x.name if same else emit.cast(x.name, carrier(dtype)), dtype)
    # ONNX leaves NaN and values outside the integer's range undefined.
    wide = emit.cast(emit("Where", emit("IsNaN", x.name), x.number(0), x.name), float64)
    result, limits = emit.cast(wide, int64), np.iinfo(dtype)
    for comparison, limit in ("GreaterOrEqual", limits.max), ("LessOrEqual", limits.min):
        outside = emit(comparison, wide, np.array(limit, float64))
        result = emit("Where", outside, np.array(limit, int64), result)
    return result


def _relu(emit: Writer, x: Value) -> str:
    return emit("Relu", x.name) if x.dtype in FLOATS else emit("Max", x.name, x.number(0))


def _log1p(emit: Writer, x: Value) -> str:
    """log(1 + x), scaled by what the addition lost of x."""
    total = emit("Add", x.name, x.number(1))
    logarithm, kept = emit("Log", total), emit("Sub", total, x.number(1))
    scaled = emit("Mul", logarithm, emit("Div", x.name, kept))
    inexact = emit("Where", emit("Equal", kept, x.number(0)), x.name, scaled)
    return emit("Where", emit("Equal", kept, x.name), logarithm, inexact)


def _shift_right(emit: Writer, x: Value, bits: Value) -> str:
    """ONNX shifts only unsigned numbers, so a negative one is inverted before and after."""
    unsigned, zero = np.dtype(np.uint64), x.number(0)
    sign = emit("Where", emit("Less", x.name, zero), x.number(-1), zero)
    operands = emit.cast(emit("BitwiseXor", x.name, sign), unsigned), emit.cast(bits.name, unsigned)
    shifted = emit("BitShift", *operands, direction="RIGHT")
    return emit("BitwiseXor", emit.cast(shifted, int64), sign)


def _where(emit: Writer, condition: Value, a: Value, b: Value) -> str:
    choose = on_numbers(lambda _, a, b: emit("Where", condition.name, a.name, b.name))
    return choose(emit, a, b)


def _reduce(operator: str, emit: Writer, x: Value, *, axes: tuple[int, ...], **_: bool) -> str:
    return emit(operator, x.name, axes) if axes else x.name


_SAME_MEANING = {
    "floor": "Floor",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "sin": "Sin",
    "cos": "Cos",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "div": "Div",
    "c_div": "Div",
    "power": "Pow",
    "equal": "Equal",
}
_OVERFLOWING = {"neg": "Neg", "absolute": "Abs", "add": "Add", "sub": "Sub", "mul": "Mul"}

RULES: dict[str, Rule] = {
    **{name: _plain(operator) for name, operator in _SAME_MEANING.items()},
    **{name: wrapping(_plain(operator)) for name, operator in _OVERFLOWING.items()},
    "identity": lambda _, x: x.name,
    "stop_gradient": lambda _, x: x.name,
    "cast": _cast,
    "relu": _relu,
    "log1p": _log1p,
    "c_fmod": lambda emit, a, b: emit("Mod", a.name, b.name, fmod=1),
    "maximum": on_numbers(_plain("Max")),
    "minimum": on_numbers(_plain("Min")),
    "not_equal": lambda emit, a, b: emit("Not", emit("Equal", a.name, b.name)),
    "less": on_numbers(_plain("Less"), gives_bool=True),
    "less_equal": on_numbers(_plain("LessOrEqual"), gives_bool=True),
    "bitwise_and": _bitwise("And"),
    "bitwise_or": _bitwise("Or"),
    "bitwise_xor": _bitwise("Xor"),
    "c_shift": _shift_right,
    "where": _where,
    "reduce_sum": on_numbers(wrapping(partial(_reduce, "ReduceSum"))),
    "reduce_max": on_numbers(partial(_reduce, "ReduceMax")),
    "reduce_min": on_numbers(partial(_reduce, "ReduceMin")),
}
