"""Metrics of how far predictions are from the truth."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mstrain.core import register
from mstrain.core.dtypes import Array
from mstrain.tasks.base import Scored
from mstrain.tasks.metrics.base import Metric


@register("mae")
class MeanAbsoluteError(Metric):
    """The mean absolute error, in the labels' own units."""

    labels, higher_is_better = ("values",), False

    def statistics(self, scored: Scored) -> Array:
        return np.array([np.abs(scored.predicted - scored.actual).sum(), scored.actual.size])

    def value(self, total: Array) -> float:
        return float(total[0] / total[1])


@register("rmse")
class RootMeanSquaredError(Metric):
    """The root of the mean squared error over all outputs, in the labels' own units."""

    labels, higher_is_better = ("values",), False

    def statistics(self, scored: Scored) -> Array:
        return np.array([np.square(scored.predicted - scored.actual).sum(), scored.actual.size])

    def value(self, total: Array) -> float:
        return float(np.sqrt(total[0] / total[1]))


@register("perplexity")
class Perplexity(Metric):
    """e to the mean cross-entropy of the tokens, without label smoothing or weights."""

    labels, higher_is_better = ("classes",), False

    def statistics(self, scored: Scored) -> Array:
        return np.array([-scored.log_likelihoods.sum(), len(scored.actual)])

    def value(self, total: Array) -> float:
        return float(np.exp(total[0] / total[1]))


@dataclass(frozen=True)
class Spread:
    """For each output: the labels' mean and squares around it, and the squared errors."""

    count: int
    mean: Array
    squares: Array
    errors: Array
    pooled: bool

    def __add__(self, other: Spread) -> Spread:
        # Chan's update, which stays exact for labels with a large offset.
        count, shift = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + shift**2 * (self.count * other.count / count)
        mean = self.mean + shift * (other.count / count)
        return Spread(count, mean, squares, self.errors + other.errors, self.pooled)


@register("r2")
class RSquared(Metric):
    """The share of the labels' variance that is explained. Their own mean would score 0."""

    labels = ("values",)

    def statistics(self, scored: Scored) -> Spread:
        actual = scored.actual
        mean = actual[0] + (actual - actual[0]).mean(0)  # exact for a constant
        squares, errors = (np.square(actual - each).sum(0) for each in (mean, scored.predicted))
        return Spread(len(actual), mean, squares, errors, scored.task.pooled)

    def value(self, total: Spread) -> float:
        varies = total.squares > 0
        if total.pooled or not varies.any():
            return float(1 - total.errors.sum() / total.squares.sum())
        return float(np.where(varies, 1 - total.errors / total.squares, total.errors == 0).mean())
