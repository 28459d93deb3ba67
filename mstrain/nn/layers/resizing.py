"""Layers that resize an image or a sequence."""

from mstrain import ops
from mstrain.core import Tensor, register
from mstrain.errors import UsageError
from mstrain.nn.cell import Cell
from mstrain.ops.arguments import choice
from mstrain.ops.resizing import ResizeMode

__all__ = ["Upsample"]


@register
class Upsample(Cell):
    """Resizes the axes after the channels to size, or by scale_factor."""

    def __init__(
        self,
        size: int | tuple[int, ...] | None = None,
        scale_factor: float | tuple[float, ...] | None = None,
        mode: ResizeMode = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        if (size is None) == (scale_factor is None):
            raise UsageError("give either size or scale_factor")
        self.size, self.scale_factor = size, scale_factor
        self.mode = choice("mode", mode, ResizeMode)
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def construct(self, x: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return ops.interpolate(x, self.size, self.scale_factor, *options)
