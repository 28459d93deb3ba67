"""The sliding window of a convolution or a pool, and the padding that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from mstrain.core import Tensor, primitives
from mstrain.errors import UsageError
from mstrain.ops.arguments import choice, counts, require_axes

PadMode: TypeAlias = Literal["same", "valid", "pad"]
Size2d: TypeAlias = int | tuple[int, int]
Padding2d: TypeAlias = int | tuple[int, int] | tuple[int, int, int, int]
"""For all sides, for (height, width), or for (top, bottom, left, right)."""

Size3d: TypeAlias = int | tuple[int, int, int]
Padding3d: TypeAlias = Size3d | tuple[int, int, int, int, int, int]

Margin: TypeAlias = tuple[int, int]

SPATIAL_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    pad_mode: PadMode
    padding: Margin

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def margin(self, length: int) -> Margin:
        """Padding (before, after). "same" gives ceil(length / stride) windows."""
        if self.pad_mode != "same":
            return self.padding
        last_start = (length - 1) // self.stride * self.stride
        total = max(last_start + self.reach - length, 0)
        return total // 2, total - total // 2

    def slide(self, padded: Tensor, axis: int) -> Tensor:
        """`axis` comes to count the windows, and a new last axis runs along each."""
        return primitives.unfold(
            padded, axis=axis, window=self.size, stride=self.stride, dilation=self.dilation
        )


STILL = Window(size=1, stride=1, dilation=1, pad_mode="valid", padding=(0, 0))


def windows(
    rank: int,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int],
    pad_mode: PadMode,
    padding: int | Sequence[int],
    dilation: int | Sequence[int] = 1,
) -> tuple[Window, ...]:
    """One window for each of `rank` spatial axes, from the arguments as users write them."""
    if isinstance(padding, Sequence) and len(padding) == rank:
        padding = [side for side in padding for _ in range(2)]
    sides = counts("padding", padding, 2 * rank, least=0)
    if (pad_mode := choice("pad_mode", pad_mode, PadMode)) != "pad" and any(sides):
        raise UsageError(f"padding has no effect with pad_mode {pad_mode!r}; set pad_mode to 'pad'")
    return tuple(
        map(
            Window,
            counts("kernel_size", kernel_size, rank),
            counts("stride", stride, rank),
            counts("dilation", dilation, rank),
            [pad_mode] * rank,
            zip(sides[::2], sides[1::2], strict=True),
        )
    )


def require_spatial(operation: str, x: Tensor, rank: int) -> None:
    require_axes(operation, x, "batch", "channels", *SPATIAL_AXES[rank])
