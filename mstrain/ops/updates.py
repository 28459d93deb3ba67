"""Operations that change parameters in place."""

from dataclasses import dataclass

from mstrain.core import Parameter, Tensor, int32, primitives
from mstrain.core.scope import scope
from mstrain.core.shapes import axis_of, with_size
from mstrain.core.tensor import Operand
from mstrain.errors import ShapeError, UsageError

__all__ = ["ApplyMomentum", "write_slice"]


def write_slice(variable: Parameter, values: Tensor, start: Tensor | int, axis: int = 0) -> Tensor:
    """Overwrite the variable from `start` on along `axis`, and return its new value."""
    axis = axis_of(axis, variable.ndim)
    rows = primitives.iota(size=variable.shape[axis], dtype=int32) - start
    inside = (rows >= 0) & (rows < values.shape[axis])
    inside = inside.reshape(with_size((1,) * variable.ndim, axis, -1))
    with scope.changed(precision=None):
        moved = primitives.gather(values.astype(variable.dtype), rows, axis=axis)
        return variable.set_data(primitives.where(inside, moved, variable)).value()


def apply_momentum(
    variable: Parameter,
    accumulation: Parameter,
    learning_rate: Operand,
    gradient: Tensor,
    momentum: Operand,
    use_nesterov: bool = False,
) -> Tensor:
    """v = momentum * v + g, then w -= lr * v, or with Nesterov lr * (g + momentum * v).

    Returns the new w. The update is never lowered to the precision of an enclosing cell.
    """
    if not (isinstance(variable, Parameter) and isinstance(accumulation, Parameter)):
        raise UsageError(
            "ApplyMomentum updates its first two arguments, so they must be Parameters"
        )
    if not variable.shape == accumulation.shape == gradient.shape:
        raise ShapeError(
            f"ApplyMomentum: the variable {variable.shape}, accumulation {accumulation.shape} and"
            f" gradient {gradient.shape} must have one shape"
        )
    with scope.changed(precision=None):
        velocity = accumulation * momentum + gradient
        direction = gradient + velocity * momentum if use_nesterov else velocity
        accumulation.set_data(velocity)
        return variable.set_data(variable - direction * learning_rate).value()


@dataclass(frozen=True)
class ApplyMomentum:
    """`apply_momentum` as an operator."""

    use_nesterov: bool = False

    def __call__(
        self,
        variable: Parameter,
        accumulation: Parameter,
        learning_rate: Operand,
        gradient: Tensor,
        momentum: Operand,
    ) -> Tensor:
        return apply_momentum(
            variable, accumulation, learning_rate, gradient, momentum, self.use_nesterov
        )
