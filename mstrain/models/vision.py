"""The base class and the convolution of the image models."""

from typing import Any, Literal, TypeAlias

from mstrain.core.shapes import Spec
from mstrain.errors import ShapeError
from mstrain.nn.cell import Cell
from mstrain.nn.initializers import HeNormal
from mstrain.nn.layers import Conv2d

Stem: TypeAlias = Literal["imagenet", "cifar"]
"""Whether a network starts by shrinking the image, or keeps the size of a small one."""


class ImageModel(Cell):
    """A network for (batch, channels, height, width)."""

    @classmethod
    def infer_arguments(cls, *input_specs: Spec) -> dict[str, Any]:
        if len(shape := input_specs[0].shape) != 4:
            raise ShapeError(
                f"{cls.__name__} takes images of (batch, channels, height, width), not shape"
                f" {shape}; for rows of features, use mlp"
            )
        return {"in_channels": shape[1]}


def centred_conv(before: int, after: int, size: int, stride: int = 1, group: int = 1) -> Conv2d:
    """Pad all sides alike, as published weights expect. With a stride, "same" does not."""
    init = HeNormal(mode="fan_out", nonlinearity="relu") if group == 1 else HeNormal()
    return Conv2d(before, after, size, stride, "pad", size // 2, group=group, weight_init=init)
