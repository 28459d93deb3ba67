"""One or several numbers for each sample."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from mstrain import nn
from mstrain.core import register
from mstrain.core.dtypes import Array, float64
from mstrain.core.shapes import Spec
from mstrain.data import Split
from mstrain.data.columns import chunks
from mstrain.data.fields import squeezed
from mstrain.data.preprocessing import Preprocessing
from mstrain.data.source import LabelKind
from mstrain.errors import UsageError
from mstrain.tasks.base import Task


@register("regression")
class Regression(Task):
    """Numbers. `r2` is the mean over the outputs; with `pooled`, they count by their variance."""

    labels: ClassVar[LabelKind] = "values"
    default_loss = "MSELoss"
    metrics: tuple[str, ...] = "rmse", "mae", "r2"

    def __init__(self, data: Preprocessing, pooled: bool = False) -> None:
        super().__init__(data)
        self.pooled = pooled
        if data.classes is not None:
            raise UsageError(f"it needs numbers, but the data's labels are {data.classes} classes")

    def attach(self, network: nn.Cell, loss: nn.Cell | None, output: Spec) -> None:
        super().attach(network, loss, output)
        if not self.fits_output():
            raise self.mismatch("one output for each number")

    def fits_output(self) -> bool:
        return squeezed(self.output.shape) == squeezed(self.target.shape)

    def predict(self, output: Array) -> Array:
        return super().predict(output).reshape(len(output), *self.target.shape)

    def baseline(self, train: Split) -> Array:
        assert train.labels is not None
        total = sum(train.labels[chunk].sum(0, float64) for chunk in chunks(train.labels))
        return self.link.invert(np.reshape(total / len(train), self.output.shape))
