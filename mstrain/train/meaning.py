"""What a network's first output says about a sample, which the loss and the labels decide."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from mstrain import nn
from mstrain.core.dtypes import Array, float64
from mstrain.core.shapes import Shape
from mstrain.data import Split
from mstrain.data.batches import batches
from mstrain.errors import RunError, UsageError
from mstrain.runs.data_info import DataInfo
from mstrain.train.build.objective import REGRESSION_LOSSES, Criterion, Objective, axis_of_classes

GROUPED_VALUES = 1 << 18
"""Batches are joined until they hold so many outputs, as small ones are slow to handle."""


def first_outputs(objective: Objective, split: Split, batch_size: int) -> Iterator[Array]:
    """The network's first output for all samples, in order, some at a time."""
    pending: list[Array] = []
    done = 0
    for inputs, *_ in batches(split, np.arange(len(split)), batch_size):
        output = objective.predictor(inputs)[0].asnumpy()
        if output.shape[:1] != inputs.shape[:1]:
            raise UsageError(
                f"the network gives shape {output.shape} for {len(inputs):,} samples,"
                " and so no prediction for each; make that its first output"
            )
        if np.isnan(output).any():
            row = done + int(np.argwhere(np.isnan(output))[0, 0])
            raise RunError(f"the network gives NaN for sample {row + 1:,}; check its values")
        pending.append(output)
        done += len(output)
        if len(pending) * output.size >= GROUPED_VALUES or done == len(split):
            yield np.concatenate(pending)
            pending = []


def has_one_each(output: Array, labels: Shape) -> bool:
    return output.shape in (labels, (*labels, 1))


def class_scores(criterion: Criterion, output: Array, labels: Shape) -> Array | None:
    """For each label, one number a class, the largest of which wins. None if it has no such."""
    loss = criterion.loss
    if criterion.classes == 2 and has_one_each(output, labels):
        # The output is a logit, unless the loss fits it to 0 and 1 as they are.
        positive = output.reshape(labels).astype(float64)
        negative = 1 - positive if isinstance(loss, REGRESSION_LOSSES) else np.zeros(labels)
        return np.stack([negative, positive], axis=-1)
    axis = axis_of_classes(loss, output.shape, labels)
    if axis is None and criterion.is_of_text and output.shape[:-1] == labels:
        return output  # with as many characters as positions, shapes cannot tell
    return None if axis is None else np.moveaxis(output, axis, -1)


class Meaning:
    def __init__(self, objective: Objective, data: DataInfo) -> None:
        self._data, self._criterion = data, objective.criterion
        self._loss = None if objective.criterion is None else objective.criterion.loss
        cells = objective.predictor.network.cells_and_names()
        self._has_softmax = any(isinstance(cell, nn.Softmax) for _, cell in cells)

    def class_names(self, count: int) -> list[str]:
        """A network may have more outputs than the data has classes."""
        names = list(self._data.class_names or ())
        return names + [str(number) for number in range(len(names), count)]

    def scores(self, output: Array) -> Array | None:
        """The `class_scores` in float64. None for values."""
        if self._criterion is None or self._data.classes is None:
            return None
        labels = self._data.specs(len(output))[1].shape
        scores = class_scores(self._criterion, output, labels)
        return None if scores is None else scores.astype(float64)

    def probabilities(self, scores: Array, output: Array) -> Array:
        """The scores as the loss reads them, summing to 1."""
        if isinstance(self._loss, REGRESSION_LOSSES):
            shares = np.maximum(scores, np.finfo(np.float32).tiny)
        elif isinstance(self._loss, nn.BCEWithLogitsLoss) and scores.size == output.size:
            shares = _softmax(-np.logaddexp(0, -scores))
        else:
            shares = _softmax(scores)
            if self._has_softmax:
                summing = np.isclose(scores.sum(-1, keepdims=True), 1, atol=0.02)
                shares = np.where(summing & (scores >= 0).all(-1, keepdims=True), scores, shares)
        return _normalized(shares)

    def values(self, output: Array) -> Array:
        """A row for each sample, in the labels' own units."""
        values = output.reshape(len(output), prod(output.shape[1:])).astype(float64)
        if isinstance(self._loss, nn.BCEWithLogitsLoss):
            values = np.exp(-np.logaddexp(0, -values))
        mean, std = self._data.label_scale or (0, 1)
        return np.asarray(values * std + mean)


def _softmax(logits: Array) -> Array:
    finite = np.nan_to_num(logits, posinf=1e300, neginf=-1e300)
    return _normalized(np.exp(finite - finite.max(-1, keepdims=True)))


def _normalized(shares: Array) -> Array:
    return np.asarray(shares / shares.sum(-1, keepdims=True))
