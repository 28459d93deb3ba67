"""Changes to the colours and the geometry of 8-bit pictures, which Pillow makes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, TypeAlias

import numpy as np
from annotated_types import Ge, Le

from mstrain.core import register
from mstrain.core.dtypes import Array, uint8
from mstrain.data.augment.base import Chance
from mstrain.data.augment.transforms import Transform
from mstrain.data.dataset import Dataset, Fitted
from mstrain.errors import UsageError

if TYPE_CHECKING:  # Pillow is imported when it is needed, which most runs never do
    from PIL.Image import Image

Strength: TypeAlias = Annotated[float, Ge(0), Le(1)]

MOST_OPERATIONS = 8
FULL_MAGNITUDE = 10
GREY = 128


class PhotoTransform(Transform):
    def fit(self, dataset: Dataset) -> Fitted:
        super().fit(dataset)
        inputs = dataset.train.inputs
        if inputs.dtype != uint8 or inputs.shape[1] not in (1, 3) or dataset.full_scale != 255:
            raise UsageError(
                "this takes grey or colour pictures with values from 0 to 255; take it out of"
                " `augment`"
            )
        return {}

    def apply(self, images: Array, draws: Array) -> Array:
        import PIL.Image

        mode = "RGB" if images.shape[1] == 3 else "L"
        for planes, own in zip(images, draws.tolist(), strict=True):
            picture = PIL.Image.merge(mode, [PIL.Image.fromarray(plane) for plane in planes])
            planes[:] = [np.asarray(plane) for plane in self.change(picture, own).split()]
        return images

    @abstractmethod
    def change(self, picture: Image, draws: list[float]) -> Image: ...


@register("color_jitter")
class ColorJitter(PhotoTransform):
    """Scales brightness, contrast and saturation by up to these shares, and turns the hue.

    `hue` is a share of the colour circle. The four come in a random order.
    """

    draws = 8

    def __init__(
        self,
        brightness: Strength = 0.4,
        contrast: Strength = 0.4,
        saturation: Strength = 0.4,
        hue: Annotated[float, Ge(0), Le(0.5)] = 0.0,
    ) -> None:
        self.limits = {
            "Brightness": brightness,
            "Contrast": contrast,
            "Color": saturation,
            "Hue": hue,
        }

    def change(self, picture: Image, draws: list[float]) -> Image:
        for _, draw, (quality, limit) in sorted(
            zip(draws[4:], draws, self.limits.items(), strict=False)
        ):
            if amount := limit * (2 * draw - 1):
                picture = (
                    _turned(picture, amount)
                    if quality == "Hue"
                    else _enhanced(picture, quality, amount)
                )
        return picture

    def apply_to_masks(self, masks: Array, draws: Array) -> Array:
        return masks  # no pixel moves


@register("rand_augment")
class RandAugment(PhotoTransform):
    """Picks `operations` of 14 changes to colours and geometry (Cubuk et al., 2020).

    Each applies with the chance `probability`, at a `magnitude` of up to 10.
    """

    draws = 3 * MOST_OPERATIONS

    def __init__(
        self,
        operations: Annotated[int, Ge(1), Le(MOST_OPERATIONS)] = 2,
        magnitude: Annotated[float, Ge(0), Le(FULL_MAGNITUDE)] = 9.0,
        probability: Chance = 0.5,
    ) -> None:
        self.operations, self.magnitude, self.probability = operations, magnitude, probability

    def change(self, picture: Image, draws: list[float]) -> Image:
        for turn in range(self.operations):
            which, chance, sign = draws[3 * turn : 3 * turn + 3]
            if chance < self.probability:
                level = self.magnitude / FULL_MAGNITUDE * (1 if sign < 0.5 else -1)
                choices = _operations(picture, level)
                picture = choices[int(which * len(choices))]()
        return picture


def _operations(picture: Image, level: float) -> list[Callable[[], Image]]:
    """RandAugment's choices, at a level from -1 to 1."""
    from PIL import ImageOps
    from PIL.Image import Resampling, Transform

    fill, bicubic = (GREY,) * len(picture.mode), Resampling.BICUBIC

    def moved(*matrix: float) -> Image:
        return picture.transform(picture.size, Transform.AFFINE, matrix, bicubic, fillcolor=fill)

    return [
        lambda: ImageOps.autocontrast(picture),
        lambda: ImageOps.equalize(picture),
        lambda: ImageOps.invert(picture),
        lambda: ImageOps.posterize(picture, 8 - round(4 * abs(level))),
        lambda: ImageOps.solarize(picture, round(256 * (1 - abs(level)))),
        lambda: _enhanced(picture, "Brightness", 0.9 * level),
        lambda: _enhanced(picture, "Color", 0.9 * level),
        lambda: _enhanced(picture, "Contrast", 0.9 * level),
        lambda: _enhanced(picture, "Sharpness", 0.9 * level),
        lambda: picture.rotate(30 * level, bicubic, fillcolor=fill),
        lambda: moved(1, 0.3 * level, 0, 0, 1, 0),
        lambda: moved(1, 0, 0, 0.3 * level, 1, 0),
        lambda: moved(1, 0, 0.45 * level * picture.width, 0, 1, 0),
        lambda: moved(1, 0, 0, 0, 1, 0.45 * level * picture.height),
    ]


def _enhanced(picture: Image, quality: str, amount: float) -> Image:
    from PIL import ImageEnhance

    changed: Image = getattr(ImageEnhance, quality)(picture).enhance(1 + amount)
    return changed


def _turned(picture: Image, share: float) -> Image:
    import PIL.Image

    if picture.mode != "RGB":
        return picture
    hue, *others = picture.convert("HSV").split()
    hue = hue.point([(value + round(share * 255)) % 255 for value in range(256)])
    return PIL.Image.merge("HSV", [hue, *others]).convert("RGB")
