"""U-Net (Ronneberger et al., 2015), with padded convolutions and batch normalization."""

from itertools import pairwise
from typing import Annotated, Any

from annotated_types import Le

from mstrain import ops
from mstrain.core import Tensor, register
from mstrain.models.vision import ImageModel, centred_conv
from mstrain.nn.cell import Cell
from mstrain.nn.layers import BatchNorm2d, CellList, Conv2d, MaxPool2d, ReLU, SequentialCell
from mstrain.ops.arguments import count


class UpBlock(Cell):
    """Halve the channels, double the size, and mix with the encoder's features of that size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce = centred_conv(2 * width, width, 1)
        self.conv = _double_conv(2 * width, width)

    def construct(self, x: Tensor, skip: Tensor) -> Any:
        height, width = skip.shape[2:]
        # Pooling rounded an odd size up, so cropping puts each pixel back where it came from.
        x = ops.interpolate(self.reduce(x), scale_factor=2)[:, :, :height, :width]
        return self.conv(ops.concat([skip, x], 1))


@register("unet")
class UNet(ImageModel):
    """Logits for every pixel. The image is halved depth times, and width doubles each time."""

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 3,
        width: int = 16,
        depth: Annotated[int, Le(10)] = 3,
    ) -> None:
        super().__init__()
        widths = [count("width", width) * 2**level for level in range(count("depth", depth) + 1)]
        self.stem = _double_conv(in_channels, width)
        self.pool = MaxPool2d(2, 2, "same")
        self.down = CellList(_double_conv(before, after) for before, after in pairwise(widths))
        self.up = CellList(map(UpBlock, reversed(widths[:-1])))
        self.head = Conv2d(width, count("num_classes", num_classes), 1, has_bias=True)

    def construct(self, x: Tensor) -> Any:
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x)
            x = block(self.pool(x))
        for block in self.up:
            x = block(x, skips.pop())
        return self.head(x)


def _double_conv(before: int, after: int) -> Cell:
    return SequentialCell(
        [centred_conv(before, after, 3), BatchNorm2d(after), ReLU()],
        [centred_conv(after, after, 3), BatchNorm2d(after), ReLU()],
    )
