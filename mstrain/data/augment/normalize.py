"""Standardising the inputs' channels. It is measured here, and applied in the compiled step."""

import numpy as np

from mstrain.core import register
from mstrain.core.dtypes import Array, float32, float64
from mstrain.data.augment.base import Augmentation, Positive, need_values
from mstrain.data.columns import Column, chunks, take
from mstrain.data.dataset import Dataset, Fitted
from mstrain.data.moments import moments
from mstrain.errors import UsageError

MEASURED_VALUES = 1 << 25
"""`normalize` measures about this many input values, in samples spread over the training data."""


@register("normalize")
class Normalize(Augmentation):
    """(input - mean) / std for each channel, with pixels from 0 to 1; also outside training.

    What is left out is measured on the training data. It comes last wherever it is listed, as
    part of the compiled step.
    """

    def __init__(
        self,
        mean: float | tuple[float, ...] | None = None,
        std: Positive | tuple[Positive, ...] | None = None,
    ) -> None:
        self.mean, self.std = mean, std

    def fit(self, dataset: Dataset) -> Fitted:
        need_values(dataset)
        inputs = dataset.train.inputs
        if "normalize" in dataset.fitted:
            raise UsageError("`normalize` is listed twice; keep one")
        if inputs.ndim < 2:
            raise UsageError("a sample is a single number, which has no channels to normalize")
        settings = {"mean": self.mean, "std": self.std}
        measured = _moments(inputs, dataset.full_scale or 1) if None in settings.values() else {}
        channels, fitted = inputs.shape[1], {}
        for key, setting in settings.items():
            values = np.atleast_1d(measured[key] if setting is None else setting)
            if len(values) not in (1, channels):
                raise UsageError(
                    f"`{key}` has {len(values)} values; give one, or one for each of the"
                    f" data's {channels} channels"
                )
            fitted[key] = np.broadcast_to(values, channels).astype(float64).tolist()
        if dataset.full_scale and max(fitted["mean"]) > 1:
            raise UsageError(
                f"`mean` is {max(fitted['mean']):g}, but pixels go from 0 to 1 here; divide `mean`"
                f" and `std` by {dataset.full_scale:g}"
            )
        return {"normalize": fitted}


def normalization(fitted: Fitted) -> tuple[Array, Array] | None:
    """The float32 (mean, std) of `normalize`, if it is in use, shaped to broadcast over a batch.

    The network's input is (input / full_scale - mean) / std, in training and everywhere else.
    """
    if "normalize" not in fitted:
        return None
    shape = (-1, *[1] * (len(fitted["input"]["shape"]) - 1))
    mean, std = (np.array(fitted["normalize"][key], float32) for key in ("mean", "std"))
    return mean.reshape(shape), std.reshape(shape)


def _moments(inputs: Array | Column, full_scale: float) -> dict[str, Array]:
    """Each channel's mean and standard deviation. A constant channel gets a deviation of 1."""
    every = max(1, int(np.prod(inputs.shape)) // MEASURED_VALUES)
    rows, channels = np.arange(0, len(inputs), every), inputs.shape[1]
    scale = np.float64(full_scale)
    mean, std = moments(
        lambda chunk: take(inputs, rows[chunk]).swapaxes(0, 1).reshape(channels, -1).T / scale,
        chunks(inputs, len(rows)),
        threads=1,
    )
    return {"mean": mean, "std": std}
