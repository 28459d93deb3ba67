"""Operations that change parameters in place."""

from dataclasses import dataclass

from mstrain.core import Parameter, Tensor, int32
from mstrain.core.dispatch import as_tensor
from mstrain.core.scope import scope
from mstrain.core.shapes import axis_of, with_size
from mstrain.core.slice_update import update_slice
from mstrain.core.tensor import Operand
from mstrain.errors import ShapeError, UsageError
from mstrain.ops.creation import as_indices

__all__ = ["ApplyMomentum", "assign", "assign_add", "assign_sub", "write_slice"]


def assign(variable: Parameter, value: Operand) -> Tensor:
    """Give the parameter new values, and return them."""
    if not isinstance(variable, Parameter):
        raise UsageError("assign changes its first argument, so that must be a Parameter")
    return variable.set_data(Tensor(value, variable.dtype).broadcast_to(variable.shape)).value()


def assign_add(variable: Parameter, value: Operand) -> Tensor:
    with scope.changed(precision=None):
        return assign(variable, variable + value)


def assign_sub(variable: Parameter, value: Operand) -> Tensor:
    with scope.changed(precision=None):
        return assign(variable, variable - value)


def write_slice(variable: Parameter, values: Tensor, start: Tensor | int, axis: int = 0) -> Tensor:
    """Overwrite the variable from `start` on along `axis`, and return its new value.

    What would fall outside is left out. In graph mode only the slice is written, provided that
    the graph reads the variable only afterwards, as it does a key-value cache.
    """
    if not isinstance(variable, Parameter):
        raise UsageError("write_slice updates its first argument, so that must be a Parameter")
    axis, first = axis_of(axis, variable.ndim), as_indices(as_tensor(start))
    fits = values.ndim == variable.ndim and values.shape[axis] <= variable.shape[axis]
    if not fits or with_size(values.shape, axis) != with_size(variable.shape, axis):
        raise ShapeError(
            f"write_slice: shape {values.shape} is no slice of {variable.shape} along axis {axis}"
        )
    if first.size != 1:
        raise ShapeError(f"write_slice: start is one number, not of shape {first.shape}")
    if not values.size:
        return variable.value()
    with scope.changed(precision=None):
        inputs = variable, values.astype(variable.dtype), first.astype(int32).reshape(())
        return variable.set_data(update_slice(*inputs, axis=axis)).value()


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
