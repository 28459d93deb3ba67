"""What a report draws, small enough for a run's folder whatever the number of samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.tasks.base import Scored
from mstrain.tasks.metrics.base import Metric
from mstrain.tasks.metrics.ranking import AreaUnderCurve

MOST_CURVES, THRESHOLDS = 8, 60
MOST_PAIRS, MOST_PAIRS_OF_A_GROUP = 600, 1 << 16


class Curves(AreaUnderCurve):
    """ROC and precision-recall curves: of the rarer of two classes, or of those ranked worst."""

    def written(self, names: Sequence[str]) -> list[dict[str, Any]]:
        if np.isnan(self.result()):
            return []
        curves = [
            _curve(name, own, every)
            for name, (own, every) in zip(names, self.total.classes(), strict=False)
            if 0 < len(own) < len(every)
        ]
        if len(curves) == 2 and self.total.pieces[0][0].ndim == 1:
            return [min(reversed(curves), key=lambda each: each["count"])]
        worst = sorted(curves, key=lambda each: each["auc"])[:MOST_CURVES]
        return [each for each in curves if any(each is other for other in worst)]


def _curve(name: str, own: Array, every: Array) -> dict[str, Any]:
    """Thresholds are spread over the class's own samples too, or a rare one would get few."""
    spread = (each[np.linspace(0, len(each) - 1, THRESHOLDS).astype(int)] for each in (own, every))
    thresholds = np.unique(np.concatenate(list(spread)))[::-1]
    hits, chosen = (len(each) - each.searchsorted(thresholds) for each in (own, every))
    return {
        "class": name,
        "count": len(own),
        "auc": AreaUnderCurve.area(own, every),
        "recall": (hits / len(own)).round(4).tolist(),
        "precision": (hits / chosen).round(4).tolist(),
        "false_positive_rate": ((chosen - hits) / (len(every) - len(own))).round(4).tolist(),
    }


class Residuals(Metric):
    """Predicted values beside the true ones, evenly spread over the predictions' order."""

    labels = ("values",)

    def statistics(self, scored: Scored) -> list[Array]:
        stride = -(-scored.actual.size // MOST_PAIRS_OF_A_GROUP) | 1
        return [np.stack([x.reshape(-1)[::stride] for x in (scored.predicted, scored.actual)])]

    def value(self, total: list[Array]) -> float:
        return float(np.subtract(*np.concatenate(total, axis=1)).mean())

    def written(self) -> dict[str, list[float]]:
        pairs = np.concatenate(self.total or [np.empty((2, 0))], axis=1)
        pairs = pairs[:, np.isfinite(pairs).all(0)]
        chosen = np.linspace(0, pairs.shape[1] - 1, min(MOST_PAIRS, pairs.shape[1])).astype(int)
        predicted, actual = pairs[:, np.lexsort(pairs[::-1])[chosen]].tolist()
        return {"predicted": predicted, "actual": actual}
