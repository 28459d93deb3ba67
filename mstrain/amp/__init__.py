"""Automatic mixed precision: which operations run in half precision, and loss scaling."""

from mstrain.amp.building import build_train_network
from mstrain.amp.levels import LEVELS, apply_level, auto_mixed_precision, uses_float16
from mstrain.amp.managers import DynamicLossScaleManager, FixedLossScaleManager, LossScaleManager
from mstrain.amp.scalers import DynamicLossScaler, StaticLossScaler, all_finite

__all__ = [
    "LEVELS",
    "DynamicLossScaleManager",
    "DynamicLossScaler",
    "FixedLossScaleManager",
    "LossScaleManager",
    "StaticLossScaler",
    "all_finite",
    "apply_level",
    "auto_mixed_precision",
    "build_train_network",
    "uses_float16",
]
