"""Refusing labels that the loss or the metrics would silently misread."""

from __future__ import annotations

from math import ceil

import numpy as np

from mstrain.config import Config
from mstrain.core import Tensor
from mstrain.data import Split
from mstrain.data.columns import take
from mstrain.tasks.links import SIGMOID
from mstrain.train.build.model import Model

SAMPLED_INPUTS = 64
"""How many of an autoencoder's inputs are checked, as they may be images to decode."""


def check_target_range(config: Config, train: Split, model: Model) -> None:
    """Outside 0 to 1, binary cross-entropy falls without end, and f1 scores something else."""
    task = model.task
    are_flags = task.labels == "flags"
    if config.loss is None or task.data.classes or not (are_flags or task.link is SIGMOID):
        return
    if (targets := train.labels) is None:
        rows = np.arange(0, len(train), ceil(len(train) / SAMPLED_INPUTS))
        targets = model.objective.targets(Tensor.wrap(take(train.inputs, rows))).asnumpy()
    low, high = float(targets.min()), float(targets.max())
    if low >= 0 and high <= 1:
        return
    subject = "the task multilabel" if are_flags else config.loss.type
    fix = "for classes or numbers, set another `task`" if are_flags else "use MSELoss"
    raise config.loss.entry.location.error(
        f"{subject} needs targets from 0 to 1, but these, as the loss gets them, go from"
        f" {low:.3g} to {high:.3g}; {fix}"
    )
