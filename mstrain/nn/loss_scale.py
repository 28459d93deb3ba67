"""Cells that hold a loss scale and update it after each step."""

import numpy as np

from mstrain.core import Parameter, Tensor, primitives
from mstrain.core.scope import scope
from mstrain.errors import UsageError
from mstrain.nn.cell import Cell
from mstrain.ops.arguments import count, positive

__all__ = ["DynamicLossScaleUpdateCell", "FixedLossScaleUpdateCell"]

LARGEST_SCALE = float(np.finfo(np.float32).max)


class FixedLossScaleUpdateCell(Cell):
    """A constant loss scale."""

    def __init__(self, loss_scale_value: float) -> None:
        super().__init__()
        # In float64, so that a factor such as 3 leaves no drift after many rises and falls.
        value = np.float64(positive("the loss scale", loss_scale_value))
        self.loss_scale = Parameter(value, requires_grad=False)

    def get_loss_scale(self) -> float:
        return float(self.loss_scale)

    def construct(self, overflow: Tensor) -> None:
        pass


class DynamicLossScaleUpdateCell(FixedLossScaleUpdateCell):
    """An overflow divides the scale, down to 1; `scale_window` clean steps in a row multiply it."""

    def __init__(self, loss_scale_value: float, scale_factor: float, scale_window: int) -> None:
        super().__init__(loss_scale_value)
        if positive("the scale's factor", scale_factor) <= 1:
            raise UsageError(f"the scale's factor must be above 1, not {scale_factor}")
        self.scale_factor = float(scale_factor)
        self.scale_window = count("the scale's window", scale_window)
        self.clean_steps = Parameter(np.int32(0), requires_grad=False)

    def construct(self, overflow: Tensor) -> None:
        with scope.changed(precision=None):
            clean = primitives.where(overflow, 0, self.clean_steps + 1)
            due = clean >= self.scale_window
            raised = self.loss_scale * self.scale_factor
            lowered = primitives.maximum(self.loss_scale / self.scale_factor, 1)
            kept = primitives.where(due & (raised <= LARGEST_SCALE), raised, self.loss_scale)
            self.loss_scale.set_data(primitives.where(overflow, lowered, kept))
            self.clean_steps.set_data(primitives.where(due, 0, clean))
