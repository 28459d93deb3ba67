"""The task that follows from the data and the loss, for a config that names none."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mstrain import nn
from mstrain.data import Dataset
from mstrain.data.columns import chunks
from mstrain.data.source import LabelKind
from mstrain.tasks.links import REGRESSION_LOSSES

CUSTOM = "custom"
_CLASS_LOSSES = nn.SoftmaxCrossEntropyWithLogits, nn.BCEWithLogitsLoss


def labels_for(loss: Callable[..., Any] | None) -> LabelKind | None:
    """Return what a type of loss takes, if it says."""
    if not isinstance(loss, type):
        return None
    if getattr(loss, "takes_classes", False) or issubclass(loss, _CLASS_LOSSES):
        return "classes"
    return "values" if issubclass(loss, REGRESSION_LOSSES) else None


def implied_task(dataset: Dataset, loss: Callable[..., Any] | None) -> str:
    labels, inputs = dataset.train.labels, dataset.train.inputs
    if loss is None or labels is None:
        return CUSTOM
    if dataset.task is not None:
        return dataset.task
    if dataset.classes is not None:
        are_masks = inputs.ndim == 4 and labels.shape[1:] == inputs.shape[2:]
        return "segmentation" if are_masks else "classification"
    is_binary = isinstance(loss, type) and issubclass(loss, nn.BCEWithLogitsLoss)
    if is_binary and all(np.isin(labels[chunk], (0, 1)).all() for chunk in chunks(labels)):
        return "multilabel"
    return "regression"
