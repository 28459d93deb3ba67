"""Reconstructing the input."""

from __future__ import annotations

from math import ceil, prod

import numpy as np

from mstrain.core import Tensor, register
from mstrain.core.dtypes import Array, float64
from mstrain.data import Split, normalization
from mstrain.data.columns import chunks, take
from mstrain.data.preprocessing import Preprocessing
from mstrain.errors import UsageError
from mstrain.tasks.regression import Regression

BASELINE_SAMPLES = 10_000


@register("autoencoder")
class Autoencoder(Regression):
    """The input again, as the network got it. The data needs no labels, and any are left out."""

    takes_labels = False

    def __init__(self, data: Preprocessing) -> None:
        super().__init__(data, pooled=True)  # some pixels hardly vary, and would decide a mean
        if self.target.choices is not None:
            raise UsageError("it needs measurements, but the inputs are ids")
        mean, std = normalization(data.fitted) or (np.zeros(()), np.ones(()))
        self._offset, self._unit = (each * (data.full_scale or 1) for each in (mean, std))

    def head_width(self, per_pixel: bool) -> int:
        return self.target.shape[0] if per_pixel else prod(self.target.shape)

    def fits_output(self) -> bool:
        return self.output.shape in (self.target.shape, (prod(self.target.shape),))

    @staticmethod
    def loss_targets(targets: Tensor, output: Tensor, classes: int | None) -> Tensor:
        is_flat = output.shape == (len(targets), prod(targets.shape[1:]))
        return targets.reshape(output.shape) if is_flat else targets

    def predict(self, output: Array) -> Array:
        values: Array = super().predict(output) * self._unit + self._offset
        return values

    def decoded(self, predicted: Array) -> Array:
        return self.data.raw_inputs.restore(Tensor(predicted, float64)).asnumpy()

    def columns(self, output: Array) -> dict[str, Array]:
        """A table's columns keep their names, since the input has them in an order of its own."""
        columns, names = super().columns(output), self.data.raw_inputs.lists.get("columns", ())
        if len(set(names)) != len(columns):
            return columns
        return dict(zip(names, columns.values(), strict=True))

    def export_head(self, output: Tensor) -> Tensor:
        values = self.link.traced(output).reshape(len(output), *self.target.shape)
        unit, offset = (Tensor(each, values.dtype) for each in (self._unit, self._offset))
        return self.data.raw_inputs.restore(values * unit + offset)

    def export_port(self) -> tuple[str, str]:
        return "prediction", "the input again, in its own units"

    def baseline(self, train: Split) -> Array:
        rows = np.arange(0, len(train), ceil(len(train) / BASELINE_SAMPLES))
        pieces = (take(train.inputs, rows[chunk]) for chunk in chunks(train.inputs, len(rows)))
        mean = sum(each.sum(0, float64) for each in pieces) / len(rows)
        return self.link.invert(((mean - self._offset) / self._unit).reshape(self.output.shape))
