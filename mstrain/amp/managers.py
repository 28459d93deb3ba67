"""The choice between a fixed and a dynamic loss scale."""

from mstrain.core import Tensor
from mstrain.nn.loss_scale import DynamicLossScaleUpdateCell, FixedLossScaleUpdateCell


class LossScaleManager:
    """Gives Python access to the loss scale that a training step's update cell holds."""

    def __init__(self, cell: FixedLossScaleUpdateCell) -> None:
        self._cell = cell

    def get_loss_scale(self) -> float:
        return self._cell.get_loss_scale()

    def update_loss_scale(self, overflow: bool) -> None:
        """Report a step that was taken by hand. A train-step cell reports its own."""
        self._cell(Tensor(bool(overflow)))

    def get_update_cell(self) -> FixedLossScaleUpdateCell | None:
        """Return the cell for TrainOneStepWithLossScaleCell, or None to ignore overflows."""
        return self._cell


class FixedLossScaleManager(LossScaleManager):
    """Without `drop_overflow_update` nothing is skipped, and nothing divides the gradients:
    give the optimizer the same `loss_scale`.
    """

    def __init__(self, loss_scale: float = 128.0, drop_overflow_update: bool = True) -> None:
        super().__init__(FixedLossScaleUpdateCell(loss_scale))
        self.drop_overflow_update = drop_overflow_update

    def get_update_cell(self) -> FixedLossScaleUpdateCell | None:
        return self._cell if self.drop_overflow_update else None


class DynamicLossScaleManager(LossScaleManager):
    """An overflow divides the scale, down to 1; `scale_window` clean steps in a row multiply it."""

    def __init__(
        self, init_loss_scale: float = 2.0**24, scale_factor: float = 2, scale_window: int = 2000
    ) -> None:
        super().__init__(DynamicLossScaleUpdateCell(init_loss_scale, scale_factor, scale_window))
