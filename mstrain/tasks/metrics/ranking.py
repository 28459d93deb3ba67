"""Metrics of how well probabilities rank the samples. Each equals scikit-learn's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import nan

import numpy as np

from mstrain.core import register
from mstrain.core.dtypes import Array
from mstrain.tasks.base import Scored
from mstrain.tasks.metrics.base import Metric

MOST_KEPT = 1 << 26
"""A ranking needs every probability at once. With more than this, the metric is left undefined."""
_COLUMNS_AT_ONCE = 16


@dataclass(frozen=True)
class Kept:
    """Pieces of (actual, probabilities), until they are too many to keep."""

    pieces: list[tuple[Array, Array]]
    size: int

    def __add__(self, other: Kept) -> Kept:
        size = self.size + other.size
        return Kept(self.pieces + other.pieces if size <= MOST_KEPT else [], size)

    def classes(self) -> Iterator[tuple[Array, Array]]:
        """Yield each class's sorted probabilities: those of its own samples, and those of all."""
        if not self.pieces:
            return
        actual = np.concatenate([labels for labels, _ in self.pieces])
        for start in range(0, self.pieces[0][1].shape[1], _COLUMNS_AT_ONCE):
            block = [shares[:, start : start + _COLUMNS_AT_ONCE].T for _, shares in self.pieces]
            for number, shares in enumerate(np.concatenate(block, axis=1), start):
                is_own = actual[:, number] if actual.ndim > 1 else actual == number
                yield np.sort(shares[is_own]), np.sort(shares)


class Ranking(Metric):
    labels = "classes", "flags"

    def statistics(self, scored: Scored) -> Kept:
        return Kept([(scored.actual, scored.probabilities)], scored.probabilities.size)

    def result(self) -> float:
        pieces = self.total.pieces if self.total else ()
        is_sound = pieces and not any(np.isnan(shares).any() for _, shares in pieces)
        return super().result() if is_sound else nan


@register("auc")
class AreaUnderCurve(Ranking):
    """The area under the ROC curve of each class that occurs against the rest, averaged."""

    def value(self, total: Kept) -> float:
        areas = [self.area(own, x) for own, x in total.classes() if 0 < len(own) < len(x)]
        return float(np.mean(areas)) if areas else nan

    @staticmethod
    def area(own: Array, every: Array) -> float:
        """The Mann-Whitney statistic, in which a tie counts half."""
        ranks = (every.searchsorted(own, "left") + every.searchsorted(own, "right")) / 2
        return float((ranks.mean() - len(own) / 2) / (len(every) - len(own)))


@register("average_precision")
class AveragePrecision(Ranking):
    """The area under the precision-recall curve: of the rarer of two classes, or else the mean."""

    def value(self, total: Kept) -> float:
        counts, areas = [], []
        for own, every in total.classes():
            precisions = (len(own) - own.searchsorted(own)) / (len(every) - every.searchsorted(own))
            counts.append(len(own))
            areas.append(float(precisions.sum() / max(1, len(own))))
        if total.pieces[0][0].ndim > 1:
            return float(np.mean(areas))
        if not any(counts[2:]):
            rarer = int(counts[1] <= counts[0])
            return areas[rarer] if counts[rarer] else nan
        return float(np.average(areas, weights=np.sign(counts)))
