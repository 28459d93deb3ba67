"""Moving pixels between an image's channels and its rows and columns."""

from collections.abc import Sequence

from mstrain.core import Tensor, primitives
from mstrain.errors import UsageError
from mstrain.ops.arguments import divisor
from mstrain.ops.windows import PadMode, Size2d, Window, require_spatial, windows

__all__ = ["pixel_shuffle", "pixel_unshuffle", "unfold"]


def unfold(
    input: Tensor,
    kernel_size: Size2d,
    dilation: Size2d = 1,
    padding: Size2d = 0,
    stride: Size2d = 1,
) -> Tensor:
    """Each window as a column of (batch, channels * rows * columns, windows)."""
    patches = _windows_of(input, *windows(2, kernel_size, stride, "pad", padding, dilation))
    return patches.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)


def image_patches(
    x: Tensor,
    ksizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: PadMode = "valid",
) -> Tensor:
    """Each window as a pixel with rows * columns * channels. A setting is (1, row, column, 1)."""
    if any(len(each) != 4 or (each[0], each[3]) != (1, 1) for each in (ksizes, strides, rates)):
        raise UsageError("ksizes, strides and rates must each be (1, rows, columns, 1)")
    patches = _windows_of(x, *windows(2, ksizes[1:3], strides[1:3], padding, 0, rates[1:3]))
    return patches.permute(0, 4, 5, 1, 2, 3).flatten(1, 3)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Spread each run of factor ** 2 channels over a square of pixels."""
    *batch, channels, height, width = input.shape
    side = upscale_factor
    channels //= divisor("upscale_factor squared", side * side, channels=channels)
    squares = input.reshape(-1, side, side, height, width).permute(0, 3, 1, 4, 2)
    return squares.reshape(*batch, channels, height * side, width * side)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    *batch, channels, height, width = input.shape
    side = divisor("downscale_factor", downscale_factor, height=height, width=width)
    squares = input.reshape(-1, height // side, side, width // side, side).permute(0, 2, 4, 1, 3)
    return squares.reshape(*batch, channels * side * side, height // side, width // side)


def _windows_of(x: Tensor, down: Window, across: Window) -> Tensor:
    require_spatial("unfold", x, 2)
    padded = primitives.pad.around(x, down.margin(x.shape[2]), across.margin(x.shape[3]))
    return across.slide(down.slide(padded, 2), 3)
