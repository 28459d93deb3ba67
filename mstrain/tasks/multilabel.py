"""Several yes-or-no labels for each sample."""

from __future__ import annotations

from math import prod

import numpy as np

from mstrain import nn
from mstrain.core import register
from mstrain.core.dtypes import Array
from mstrain.core.shapes import Spec
from mstrain.data.preprocessing import Preprocessing
from mstrain.tasks.base import as_columns
from mstrain.tasks.links import SIGMOID, link_of
from mstrain.tasks.regression import Regression


@register("multilabel")
class Multilabel(Regression):
    """Several yes-or-no labels. One is predicted where its probability is above 0.5."""

    labels = "flags"
    default_loss = "BCEWithLogitsLoss"
    metrics = "f1", "average_precision"

    def __init__(self, data: Preprocessing) -> None:
        super().__init__(data)

    def attach(self, network: nn.Cell, loss: nn.Cell | None, output: Spec) -> None:
        super().attach(network, loss, output)
        self.link = link_of(loss, SIGMOID)

    def predict(self, output: Array) -> Array:
        return self.probabilities(output) > 0.5

    def probabilities(self, output: Array) -> Array:
        return super().predict(output).clip(0, 1)

    def class_names(self) -> list[str]:
        return list(self.data.label_names) or self.data.names_of_classes(prod(self.target.shape))

    def decoded(self, predicted: Array) -> Array:
        return predicted.astype(np.int64)

    def columns(self, output: Array) -> dict[str, Array]:
        return as_columns(self.probabilities(output), names=self.data.label_names)

    def export_port(self) -> tuple[str, str]:
        return "prediction", "the probability of each label"

    def actual(self, targets: Array) -> Array:
        return super().actual(targets) > 0.5
