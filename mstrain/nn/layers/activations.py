"""Nonlinearities as cells."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from mstrain import ops
from mstrain.core import Parameter, Tensor, float32, register
from mstrain.core.registry import lookup
from mstrain.nn.cell import Cell
from mstrain.ops.arguments import choice, count, flag

__all__ = [
    "ELU",
    "GELU",
    "LeakyReLU",
    "LogSoftmax",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
]

ActivationName: TypeAlias = Literal[
    "relu", "relu6", "leakyrelu", "elu", "gelu", "silu", "sigmoid", "tanh", "softmax", "logsoftmax"
]


def get_activation(name: ActivationName) -> Cell:
    """A new cell of that type, with its default settings."""
    activation = lookup("cell", choice("activation", name, ActivationName))
    assert activation is not None
    assert issubclass(activation, Cell)
    return activation()


@register
class ReLU(Cell):
    """max(x, 0)."""

    favours_half = True

    def construct(self, x: Tensor) -> Tensor:
        return ops.relu(x)


@register
class ReLU6(Cell):
    """min(max(x, 0), 6)."""

    def construct(self, x: Tensor) -> Tensor:
        return ops.relu6(x)


@register
class LeakyReLU(Cell):
    """x above zero, alpha * x elsewhere."""

    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__()
        self.alpha = alpha

    def construct(self, x: Tensor) -> Tensor:
        return ops.leaky_relu(x, self.alpha)


@register
class ELU(Cell):
    """x above zero, alpha * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def construct(self, x: Tensor) -> Tensor:
        return ops.elu(x, self.alpha)


@register
class GELU(Cell):
    """x times the normal distribution function of x, by default in its tanh approximation."""

    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        self.approximate = flag("approximate", approximate)

    def construct(self, x: Tensor) -> Tensor:
        return ops.gelu(x, "tanh" if self.approximate else "none")


@register
class SiLU(Cell):
    """x * sigmoid(x)."""

    def construct(self, x: Tensor) -> Tensor:
        return ops.silu(x)


@register
class Sigmoid(Cell):
    """1 / (1 + exp(-x))."""

    def construct(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)


@register
class Tanh(Cell):
    """The hyperbolic tangent."""

    def construct(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


@register
class Softmax(Cell):
    """exp(x) / sum(exp(x)) along an axis."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def construct(self, x: Tensor) -> Tensor:
        return ops.softmax(x, self.axis)


@register
class LogSoftmax(Softmax):
    """x - log(sum(exp(x))) along an axis."""

    def construct(self, x: Tensor) -> Tensor:
        return ops.log_softmax(x, self.axis)


class PReLU(Cell):
    """x above zero, and elsewhere x times a learned slope for each channel, or one for all."""

    favours_half = True

    def __init__(self, channel: int = 1, w: float | Sequence[float] | Tensor = 0.25) -> None:
        super().__init__()
        self.w = Parameter(Tensor(w, float32).broadcast_to((count("channel", channel),)), "a")

    def construct(self, x: Tensor) -> Tensor:
        return ops.prelu(x, self.w)
