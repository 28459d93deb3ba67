"""How each scalar operation of the kernel IR is written for the CPU."""

from __future__ import annotations

import operator
from collections.abc import Callable

from mstrain.backends.cpu.codegen import vector_math
from mstrain.backends.cpu.codegen.values import Value
from mstrain.compiler.kernel import COMBINING
from mstrain.core.dtypes import uint32


def _keeping_nan(extreme: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: b.differs(b).choose(b, extreme(a, b)) if a.is_float else extreme(a, b)


def _floor_divide(a: Value, b: Value) -> tuple[Value, Value]:
    """NumPy's quotient and remainder. Integer division by zero gives 0 instead of trapping."""
    if a.is_float:
        remainder = a.remainder(b)
        quotient = b.equals(0).choose(a / b, ((a - remainder) / b).intrinsic("rint"))
    else:
        traps = b.equals(0) | b.equals(-1) if b.is_signed else b.equals(0)
        divisor = traps.choose(1, b)
        quotient, remainder = traps.choose(a * b, a / divisor), a.remainder(divisor)
    overshot = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    return overshot.choose(quotient - 1, quotient), overshot.choose(remainder + b, remainder)


def _shift_right(a: Value, b: Value) -> Value:
    bits = 8 * a.dtype.itemsize
    everything = (a >> (bits - 1)) >> 1
    return ((b >= 0) & (b < bits)).choose(a >> (b & (bits - 1)), everything)


OPERATIONS: dict[str, Callable[..., Value]] = {
    "cast": lambda x: x,  # rounding the result does the rest
    "neg": operator.neg,
    "absolute": lambda x: x.intrinsic("fabs") if x.is_float else (x < 0).choose(-x, x),
    "relu": lambda x: x.at_least(0),
    "floor": lambda x: x.intrinsic("floor"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "sin": vector_math.sin,
    "cos": vector_math.cos,
    "exp": vector_math.exp,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "tanh": vector_math.tanh,
    "sigmoid": vector_math.sigmoid,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "multiply_add": Value.multiply_add,
    "div": operator.truediv,
    "floor_div": lambda a, b: _floor_divide(a, b)[0],
    "mod": lambda a, b: _floor_divide(a, b)[1],
    "power": vector_math.power,
    "maximum": _keeping_nan(Value.at_least),
    "minimum": _keeping_nan(Value.at_most),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_right": _shift_right,
    "where": Value.choose,
    "pair": lambda low, high: low.bits_as(uint32) >> 16 | high.bits_as(uint32),
}
COMBINERS = {reduction: OPERATIONS[op] for reduction, op in COMBINING.items()}
