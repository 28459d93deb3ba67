"""Loss scaling for a training step that is written as a function."""

from typing import Any

from mstrain.core import Tensor
from mstrain.core.scope import scope
from mstrain.nn.loss_scale import DynamicLossScaleUpdateCell, FixedLossScaleUpdateCell
from mstrain.nn.training import any_not_finite
from mstrain.runtime.pytree import map_tensors, tensors_in


def all_finite(inputs: Any) -> Tensor:
    """Whether the tensors hold no NaN and no infinity."""
    return ~any_not_finite(tensors_in(inputs))


class StaticLossScaler:
    """Scale the loss, unscale its gradients, and report to `adjust` whether those are finite."""

    def __init__(self, scale_value: float) -> None:
        self._update = FixedLossScaleUpdateCell(scale_value)

    @property
    def scale_value(self) -> Tensor:
        return self._update.loss_scale.astype("float32")

    def scale(self, inputs: Any) -> Any:
        return _multiplied(inputs, self.scale_value)

    def unscale(self, inputs: Any) -> Any:
        with scope.changed(precision=None):
            return _multiplied(inputs, 1 / self.scale_value)

    def adjust(self, grads_finite: Tensor | bool) -> Tensor | bool:
        self._update(~Tensor(grads_finite))
        return grads_finite


class DynamicLossScaler(StaticLossScaler):
    """An overflow divides the scale, down to 1; `scale_window` clean steps in a row multiply it."""

    def __init__(self, scale_value: float, scale_factor: float, scale_window: int) -> None:
        self._update = DynamicLossScaleUpdateCell(scale_value, scale_factor, scale_window)


def _multiplied(tensors: Any, factor: Tensor) -> Any:
    with scope.changed(precision=None):
        return map_tensors(lambda x: (x * factor).astype(x.dtype), tensors)
