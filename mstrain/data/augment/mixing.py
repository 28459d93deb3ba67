"""Blending the samples of a batch, and their labels."""

from abc import ABC, abstractmethod
from math import sqrt

import numpy as np

from mstrain.core import register
from mstrain.core.dtypes import Array, float32
from mstrain.data.augment.base import Augmentation, Chance, Positive, need_images, need_values
from mstrain.data.dataset import Dataset, Fitted
from mstrain.errors import UsageError


class Mixing(Augmentation, ABC):
    """Blends a batch with itself in reverse order, labels too, with the chance `probability`.

    A sample's own share is drawn from Beta(alpha, alpha), once a batch. Mixing comes after all
    transforms. Where several are listed, each batch takes one of them.
    """

    def __init__(self, alpha: float, probability: float) -> None:
        self.alpha, self.probability = alpha, probability

    def fit(self, dataset: Dataset) -> Fitted:
        need_values(dataset)
        labels = dataset.train.labels
        if labels is None or (dataset.classes is not None and labels.ndim > 1):
            raise UsageError("mixing needs data with one label for each sample")
        if len(dataset.train.fields) > 2:
            raise UsageError("mixing needs data with one input")
        return {}

    def draw(self, generator: np.random.Generator, batches: int) -> Array:
        """For each batch, a sample's own share and then two uniform numbers."""
        draws = generator.random((batches, 3))
        shares = generator.beta(self.alpha, self.alpha, batches)
        draws[:, 0] = np.where(draws[:, 0] < self.probability, shares, 1)
        return draws

    def mixed(
        self, inputs: Array, labels: Array, classes: int | None, draws: Array
    ) -> tuple[Array, Array]:
        """A batch's float32 inputs and soft labels."""
        inputs, share = self.blend(inputs.astype(float32), *draws.tolist())
        if classes is not None:
            labels = labels[:, np.newaxis] == np.arange(classes)
        return inputs, _with_reverse(labels.astype(float32), share)

    @abstractmethod
    def blend(self, inputs: Array, share: float, x: float, y: float) -> tuple[Array, float]:
        """The mixed inputs, and the share that each really kept. It may write into `inputs`."""


@register("mixup")
class Mixup(Mixing):
    """A weighted mean of two samples, and of their labels (Zhang et al., 2018)."""

    def __init__(self, alpha: Positive = 0.2, probability: Chance = 1.0) -> None:
        super().__init__(alpha, probability)

    def blend(self, inputs: Array, share: float, x: float, y: float) -> tuple[Array, float]:
        return _with_reverse(inputs, share), share


@register("cutmix")
class Cutmix(Mixing):
    """Pastes in a rectangle of another image. Labels mix by area (Yun et al., 2019)."""

    def __init__(self, alpha: Positive = 1.0, probability: Chance = 1.0) -> None:
        super().__init__(alpha, probability)

    def fit(self, dataset: Dataset) -> Fitted:
        need_images(dataset, moves_masks=False)
        return super().fit(dataset)

    def blend(self, inputs: Array, share: float, x: float, y: float) -> tuple[Array, float]:
        height, width = inputs.shape[2:]
        reach = sqrt(1 - share) / 2
        top, bottom = (round(height * min(1, max(0, edge))) for edge in (y - reach, y + reach))
        left, right = (round(width * min(1, max(0, edge))) for edge in (x - reach, x + reach))
        inputs[:, :, top:bottom, left:right] = inputs[::-1, :, top:bottom, left:right]
        return inputs, 1 - (bottom - top) * (right - left) / (height * width)


def _with_reverse(values: Array, share: float) -> Array:
    """Overwrites `values`."""
    others = values[::-1] * (1 - share)
    values *= share
    values += others
    return values
