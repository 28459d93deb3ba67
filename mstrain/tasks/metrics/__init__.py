"""Metrics: accumulators whose results depend on neither the batch size nor the sharding."""

from mstrain.core.registry import import_all
from mstrain.tasks.metrics.base import Metric

import_all(__name__)

__all__ = ["Metric"]
