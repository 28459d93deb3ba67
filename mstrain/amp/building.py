"""Build a mixed-precision training step from a network and an optimizer."""

from typing import Any, Literal

from mstrain.amp.levels import Float32Outputs, apply_level
from mstrain.amp.managers import DynamicLossScaleManager, LossScaleManager
from mstrain.core.dtypes import float16
from mstrain.errors import UsageError
from mstrain.nn.cell import Cell
from mstrain.nn.optimizers import Optimizer
from mstrain.nn.training import TrainOneStepCell, TrainOneStepWithLossScaleCell, WithLossCell


def build_train_network(
    network: Cell,
    optimizer: Optimizer,
    loss_fn: Cell | None = None,
    level: str = "O0",
    *,
    dtype: Any = float16,
    loss_scale_manager: LossScaleManager | Literal["default"] | None = "default",
    clip_norm: float | None = None,
) -> TrainOneStepCell:
    """A training step, in train mode. It marks `network` in place; parameters stay float32.

    A separate `loss_fn` runs in float32. The default manager is a dynamic one under O2, and none
    otherwise. With a manager that looks for overflows, the step returns (loss, overflow, scale).
    """
    manager = loss_scale_manager
    if manager == "default":
        manager = DynamicLossScaleManager() if str(level).upper() == "O2" else None
    if not isinstance(manager, LossScaleManager | None):
        raise UsageError(f"loss_scale_manager must be a LossScaleManager or None, not {manager!r}")
    objective = apply_level(network, level, dtype)
    if loss_fn is not None:
        mixed = any(cell.casting is not None for _, cell in network.cells_and_names())
        objective = WithLossCell(Float32Outputs(network) if mixed else network, loss_fn)
    if manager is None or (scaler := manager.get_update_cell()) is None:
        sens = None if manager is None else manager.get_loss_scale()
        return TrainOneStepCell(objective, optimizer, sens, clip_norm=clip_norm).set_train()
    step = TrainOneStepWithLossScaleCell(objective, optimizer, scaler, clip_norm=clip_norm)
    return step.set_train()
