"""Changes to each image on its own. Images are (rows, channels, height, width)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, TypeAlias

import numpy as np
from annotated_types import Ge, Gt, Le
from numpy.lib.stride_tricks import sliding_window_view

from mstrain.core import register
from mstrain.core.dtypes import FLOATS, Array, float32
from mstrain.data.augment.base import Augmentation, Chance, Positive, has_masks, need_images
from mstrain.data.columns import take
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.images.decoding import Crop
from mstrain.data.images.files import ImageFiles
from mstrain.errors import UsageError

Share: TypeAlias = Annotated[float, Gt(0), Le(1)]


class Transform(Augmentation, ABC):
    """Changes each training image on its own, and keeps its shape, dtype and label."""

    draws: ClassVar[int]
    """How many uniform numbers it needs for an image."""

    def fit(self, dataset: Dataset) -> Fitted:
        need_images(dataset, type(self).apply_to_masks is not Transform.apply_to_masks)
        return {}

    @abstractmethod
    def apply(self, images: Array, draws: Array) -> Array:
        """The changed images, given a row of draws for each. It may write into `images`."""

    def apply_to_masks(self, masks: Array, draws: Array) -> Array:
        """Labels of each pixel, shaped like images, moved as `apply` moves their pixels.

        A transform that does not define this is refused for data with such labels.
        """
        return masks


def transformed(
    split: Split, rows: Array, transforms: Sequence[Transform], draws: Array
) -> list[Array]:
    """Each field at `rows` after the transforms, which share out the columns of `draws`."""
    ends = np.cumsum([each.draws for each in transforms])
    steps = list(zip(transforms, np.split(draws, ends[:-1], axis=1), strict=True))
    column, others = split.inputs, [take(each, rows) for each in split.columns[1:]]
    if has_masks(split):
        masks = others[-1].reshape(len(rows), -1, *column.shape[2:])
        for transform, own_draws in steps:
            masks = transform.apply_to_masks(masks, own_draws)
        others[-1] = np.ascontiguousarray(masks).reshape(others[-1].shape)
    first = transforms[0]
    if (
        isinstance(first, RandomResizedCrop)
        and isinstance(column, ImageFiles)
        and not has_masks(split)
    ):
        images = column.read_crops(rows, first.crops(steps.pop(0)[1]))
    else:
        images = take(column, rows)
    for transform, own_draws in steps:
        images = transform.apply(images, own_draws)
    return [np.ascontiguousarray(images), *others]


@register("pad_crop")
class PadCrop(Transform):
    """Pads each side by `padding` pixels, then crops to the old size at a random place."""

    draws = 2

    def __init__(
        self, padding: Annotated[int, Ge(0)] = 4, mode: Literal["zeros", "reflect"] = "zeros"
    ) -> None:
        self.padding, self.mode = padding, mode

    def fit(self, dataset: Dataset) -> Fitted:
        super().fit(dataset)
        if self.padding >= (side := min(dataset.train.inputs.shape[2:])):
            raise UsageError(f"`padding` is {self.padding}; keep it below the {side} pixels a side")
        return {}

    def apply(self, images: Array, draws: Array) -> Array:
        widths = [(0, 0), (0, 0), *[(self.padding, self.padding)] * 2]
        padded = np.pad(images, widths, "reflect" if self.mode == "reflect" else "constant")
        top, left = (draws * (2 * self.padding + 1)).astype(np.intp).T
        windows = sliding_window_view(padded, images.shape[2:], axis=(2, 3))
        cropped: Array = windows[np.arange(len(images)), :, top, left]
        return cropped

    def apply_to_masks(self, masks: Array, draws: Array) -> Array:
        return self.apply(masks, draws)


@register("random_resized_crop")
class RandomResizedCrop(Transform):
    """A crop with `scale` of the area and an aspect within `ratio`, stretched to the full size.

    Listed first, it crops the original files of an `image_folder`.
    """

    draws = 4

    def __init__(
        self,
        scale: tuple[Share, Share] = (0.08, 1.0),
        ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3),
    ) -> None:
        self.scale, self.ratio = _ordered("scale", scale), _ordered("ratio", ratio)

    def crops(self, draws: Array) -> list[Crop]:
        settings = np.column_stack([_log_uniform(self.ratio, draws[:, 0]), draws[:, 1:]])
        return [Crop(*self.scale, *row) for row in settings.tolist()]

    def apply(self, images: Array, draws: Array) -> Array:
        height, width = images.shape[2:]
        boxes = [each.box(width, height) for each in self.crops(draws)]
        left, top, right, bottom = np.array(boxes).T
        stretched = _stretched_rows(images, top, bottom).swapaxes(2, 3)
        stretched = _stretched_rows(stretched, left, right).swapaxes(2, 3)
        return _rounded_like(stretched, images)

    def apply_to_masks(self, masks: Array, draws: Array) -> Array:
        """Each pixel takes the nearest label, as classes cannot be blended."""
        height, width = masks.shape[2:]
        boxes = [each.box(width, height) for each in self.crops(draws)]
        left, top, right, bottom = np.array(boxes).T
        rows, columns = (
            np.rint(_centres(*span)).astype(np.intp)
            for span in ((top, bottom, height), (left, right, width))
        )
        masks = np.take_along_axis(masks, rows[:, None, :, None], axis=2)
        return np.take_along_axis(masks, columns[:, None, None, :], axis=3)


@register("flip")
class Flip(Transform):
    """Mirrors an image with the chance `probability`."""

    draws = 1

    def __init__(
        self, probability: Chance = 0.5, direction: Literal["horizontal", "vertical"] = "horizontal"
    ) -> None:
        self.probability, self.direction = probability, direction

    def apply(self, images: Array, draws: Array) -> Array:
        chosen = draws[:, 0] < self.probability
        images[chosen] = np.flip(images[chosen], 3 if self.direction == "horizontal" else 2)
        return images

    def apply_to_masks(self, masks: Array, draws: Array) -> Array:
        return self.apply(masks, draws)


@register("erasing")
class Erasing(Transform):
    """With the chance `probability`, paints a random rectangle in the image's mean colour.

    The rectangle has `scale` of the area and an aspect within `ratio` (Zhong et al., 2020).
    """

    draws = 5

    def __init__(
        self,
        probability: Chance = 0.5,
        scale: tuple[Share, Share] = (0.02, 0.33),
        ratio: tuple[Positive, Positive] = (0.3, 3.3),
    ) -> None:
        self.probability = probability
        self._rectangles = RandomResizedCrop(scale, ratio)

    def apply(self, images: Array, draws: Array) -> Array:
        height, width = images.shape[2:]
        chosen = np.flatnonzero(draws[:, 0] < self.probability)
        colours = _rounded_like(images[chosen].mean((2, 3), float32, keepdims=True), images)
        crops = self._rectangles.crops(draws[chosen, 1:])
        for row, colour, crop in zip(chosen, colours, crops, strict=True):
            left, top, right, bottom = map(round, crop.box(width, height))
            images[row, :, top:bottom, left:right] = colour
        return images

    def apply_to_masks(self, masks: Array, draws: Array) -> Array:
        return masks  # what is hidden is still there


def _ordered(key: str, bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise UsageError(f"`{key}` is {list(bounds)}; put the smaller number first")
    return bounds


def _log_uniform(bounds: tuple[float, float], draws: Array) -> Array:
    values: Array = bounds[0] * (bounds[1] / bounds[0]) ** draws
    return values


def _centres(start: Array, stop: Array, size: int) -> Array:
    """For each image, where `size` new pixels lie among the old ones from `start` to `stop`."""
    centres: Array = start[:, None] + (np.arange(size) + 0.5) * ((stop - start) / size)[:, None]
    return (centres - 0.5).clip(0, size - 1)


def _stretched_rows(images: Array, start: Array, stop: Array) -> Array:
    """Each image's rows from `start` to `stop`, linearly interpolated to its full height."""
    count, channels, height, width = images.shape
    centres = _centres(start, stop, height)
    above = centres.astype(np.intp)
    # With all channels of a row side by side, NumPy copies and blends in long runs.
    rows = images.swapaxes(1, 2).reshape(count * height, channels * width)
    firsts = height * np.arange(count)[:, None]
    upper = rows.take(firsts + above, axis=0).astype(float32, copy=False)
    blended: Array = rows.take(firsts + np.minimum(above + 1, height - 1), axis=0) - upper
    blended *= (centres - above).astype(float32)[:, :, None]
    blended += upper
    return blended.reshape(count, height, channels, width).swapaxes(1, 2)


def _rounded_like(values: Array, images: Array) -> Array:
    return (values if images.dtype in FLOATS else np.rint(values)).astype(images.dtype)
