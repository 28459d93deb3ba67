"""Random tensors and dropout. `set_seed` fixes them, alike in both modes."""

from collections.abc import Sequence
from math import tau
from typing import Any

from mstrain.core import Tensor, primitives
from mstrain.core.precision import composite
from mstrain.core.random import uniform
from mstrain.core.scope import scope
from mstrain.core.shapes import Shape
from mstrain.ops.arguments import count, fraction

__all__ = ["dropout", "rand", "randn"]


def rand(*size: int | Sequence[int], dtype: Any = None) -> Tensor:
    """Uniform float32 values in [0, 1), then cast to `dtype`."""
    return Tensor(uniform(_shape(size)), dtype)


def randn(*size: int | Sequence[int], dtype: Any = None) -> Tensor:
    """Standard normal float32 values, by the Box-Muller transform, then cast to `dtype`."""
    with scope.changed(precision=None):
        radius = primitives.sqrt(-2 * primitives.log(1 - rand(*size)))
        return Tensor(radius * primitives.cos(tau * rand(*size)), dtype)


@composite
def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p)."""
    if fraction("p", p) == 0 or not training:
        return input
    return primitives.where(uniform(input.shape) >= p, input * (1 / (1 - p) if p < 1 else 0.0), 0)


def _shape(size: tuple[Any, ...]) -> Shape:
    sizes = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    return tuple(count("size", each, least=0) for each in sizes)
