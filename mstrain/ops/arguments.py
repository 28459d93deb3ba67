"""Checks on the arguments of operations, layers and optimizers. Each returns the value, tidied."""

from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Integral, Real
from typing import Any, TypeVar, cast, get_args

import numpy as np

from mstrain.core import Tensor
from mstrain.errors import ShapeError, UsageError

Function = TypeVar("Function", bound=Callable[..., Any])

# Settings take part in float32 arithmetic, where others would be 0 or infinite.
SMALLEST_SETTING = float(np.finfo(np.float32).smallest_subnormal)
LARGEST_SETTING = float(np.finfo(np.float32).max)


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def counts(name: str, value: int | Sequence[int], length: int, least: int = 1) -> tuple[int, ...]:
    """`length` whole numbers. A single one stands for all."""
    values = value if isinstance(value, Sequence) else [value] * length
    if len(values) != length:
        raise UsageError(f"{name} must be one number or a list of {length}, not {value!r}")
    return tuple(count(name, each, least) for each in values)


def fraction(name: str, value: float) -> float:
    if not 0 <= _number(name, value) <= 1:
        raise UsageError(f"{name} must lie between 0 and 1, not {value!r}")
    return float(value)


def below_one(name: str, value: float) -> float:
    if not 0 <= _number(name, value) < 1:
        raise UsageError(f"{name} must be from 0 up to, but not including, 1, not {value!r}")
    return float(value)


def positive(name: str, value: float) -> float:
    if not _number(name, value) > 0:
        raise UsageError(f"{name} must be above 0, not {value!r}")
    if float(value) < SMALLEST_SETTING:
        raise UsageError(f"{name} must be above 0, but {value!r} is 0 in float32; raise it")
    return float(value)


def not_negative(name: str, value: float) -> float:
    if not _number(name, value) >= 0:
        raise UsageError(f"{name} must be a number from 0 up, not {value!r}")
    return float(value)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or abs(float(value)) > LARGEST_SETTING:
        raise UsageError(f"{name} must be a number that float32 can hold, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Accept only True or False, so that a misplaced argument does not count as true."""
    if not isinstance(value, Integral | np.bool_ | None) or value not in (0, 1, None):
        raise UsageError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: str, literal: Any) -> Any:
    """One of a Literal's lower-case words, given in any letter case."""
    words = get_args(literal)
    if not isinstance(value, str) or value.lower() not in words:
        raise UsageError(f"{name} must be one of {', '.join(words)}, not {value!r}")
    return value.lower()


def divisor(name: str, value: int, **totals: int) -> int:
    for total_name, total in totals.items():
        if total % count(name, value):
            raise UsageError(f"{name} ({value}) must divide {total_name} ({total})")
    return value


def require_axes(operation: str, x: Tensor, *axes: str) -> None:
    if x.ndim != len(axes):
        raise ShapeError(
            f"{operation} takes a tensor of ({', '.join(axes)}), not one of shape {x.shape}"
        )


def accepting(**supported: Any) -> Callable[[Function], Function]:
    """Let a function take keywords of MindSpore's, each with the one value that is supported.

    `Any` in place of that value marks a keyword that cannot change the result.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            for name in supported.keys() & kwargs.keys():
                only(name, kwargs.pop(name), supported[name])
            return function(*args, **kwargs)

        return cast(Function, checked)

    return decorate


def only(name: str, value: Any, supported: Any) -> None:
    if supported is not Any and value != supported:
        raise UsageError(f"mstrain supports only {name}={supported}, not {value}")
