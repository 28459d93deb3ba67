"""Ending a trial that does worse than half of the finished ones did after as many epochs.

The bars are worked out before a trial starts, so an epoch never waits for the journal.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

Curves: TypeAlias = list[list[float]]
"""For each fold, the best score up to each epoch, with a sign that makes lower better."""

FEWEST_TRIALS = 5
GRACE = 0.2
"""The share of a usual trial's epochs in which none is ended. Some start slowly and end well."""
WORST = 1e300


def bars(finished: Sequence[Curves]) -> Curves:
    """Return the scores that a trial must reach. One that stopped early keeps its last score."""
    if len(finished) < FEWEST_TRIALS:
        return []
    medians = []
    for curves in zip(*finished, strict=True):
        lengths = [len(each) for each in curves]
        padded = [each + each[-1:] * (max(lengths) - len(each)) for each in curves]
        medians.append(np.median(padded, axis=0))
        medians[-1][: int(GRACE * np.median(lengths))] = WORST
    return [each.tolist() for each in medians]


def falls_short(curves: Curves, bars: Curves) -> bool:
    fold, epoch = len(curves) - 1, len(curves[-1]) - 1
    return bool(bars) and epoch < len(bars[fold]) and curves[fold][epoch] > bars[fold][epoch]
