"""What a network's outputs mean: the loss, metrics, predictions and baseline of each task."""

from mstrain.core.registry import import_all
from mstrain.tasks.base import Scored, Task
from mstrain.tasks.metrics import Metric

import_all(__name__)

__all__ = ["Metric", "Scored", "Task"]
