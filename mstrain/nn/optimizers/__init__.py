"""Optimizers: each is its formula in tensor arithmetic, which the compiler fuses."""

# ruff: noqa: F403
from mstrain.nn.optimizers.adaptive import *
from mstrain.nn.optimizers.base import *
from mstrain.nn.optimizers.lars import *
from mstrain.nn.optimizers.lbfgs import *
from mstrain.nn.optimizers.momentum import *
