"""Cells: layers, losses, optimizers, schedules and the training steps made of them."""

# ruff: noqa: F403
from mstrain.nn.cell import *
from mstrain.nn.layers import *
from mstrain.nn.loss_scale import *
from mstrain.nn.losses import *
from mstrain.nn.optimizers import *
from mstrain.nn.rate_cells import *
from mstrain.nn.rate_lists import *
from mstrain.nn.schedules import *
from mstrain.nn.training import *

__all__ = [name for name, value in dict(globals()).items() if callable(value)]
