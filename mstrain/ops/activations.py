"""Nonlinearities. None overflows where its result is finite."""

from math import pi, sqrt
from typing import Literal, TypeAlias

from mstrain.core import Tensor, primitives
from mstrain.core.dispatch import as_float
from mstrain.core.precision import composite
from mstrain.core.primitives import stop_gradient, where
from mstrain.core.shapes import Axes
from mstrain.ops.arguments import choice
from mstrain.ops.elementwise import unary
from mstrain.ops.special import erfc

__all__ = [
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]

Approximation: TypeAlias = Literal["none", "tanh"]

relu = unary(primitives.relu)
sigmoid = unary(primitives.sigmoid)
tanh = unary(primitives.tanh)


def relu6(x: Tensor) -> Tensor:
    """min(max(x, 0), 6)."""
    return where(x >= 6, 6, relu(x))


@composite
def leaky_relu(input: Tensor, alpha: float = 0.2) -> Tensor:
    """x above zero, alpha * x elsewhere."""
    return where(input > 0, input, input * alpha)


@composite
def elu(input_x: Tensor, alpha: float = 1.0) -> Tensor:
    """x above zero, alpha * (exp(x) - 1) elsewhere."""
    above = input_x > 0
    x = as_float(where(above, 0, input_x))
    # exp(x) - 1 cancels near zero. This equal form does not, but its slope does in the tail,
    # so the slope is taken from exp(x).
    power = x.exp()
    less_one = stop_gradient(tanh(x * 0.5) * (power + 1)) + (power - stop_gradient(power))
    return where(above, input_x, alpha * less_one)


@composite
def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return x * sigmoid(x)


@composite
def gelu(input: Tensor, approximate: Approximation = "none") -> Tensor:
    """x times the normal distribution function of x, or that function's tanh approximation."""
    input = as_float(input)
    if choice("approximate", approximate, Approximation) == "none":
        return input * (0.5 * erfc(input * -sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps its digits in the left tail.
    slope = 2 * sqrt(2 / pi)
    return input * sigmoid(input * (slope + slope * 0.044715 * (input * input)))


@composite
def softplus(input: Tensor, beta: float = 1.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta."""
    input = as_float(input)
    if beta != 1:
        return softplus(input * beta) / beta
    # Each branch is the whole function, so every derivative is right at 0; with abs it is not.
    negative = input < 0
    return where(negative, 0, input) + primitives.log1p(where(negative, input, -input).exp())


@composite
def softmax(input: Tensor, axis: Axes = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along `axis`."""
    powers = _at_most_zero(input, axis).exp()
    return powers / powers.sum(axis, keepdims=True)


@composite
def log_softmax(logits: Tensor, axis: Axes = -1) -> Tensor:
    """x - log(sum(exp(x))) along `axis`."""
    shifted = _at_most_zero(logits, axis)
    return shifted - shifted.exp().sum(axis, keepdims=True).log()


def _at_most_zero(x: Tensor, axis: Axes) -> Tensor:
    x = as_float(x)
    # Softmax ignores a shift, so the shift needs no gradient, of any order.
    return x - stop_gradient(x.max(axis, keepdims=True))
