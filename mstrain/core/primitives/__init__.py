"""The operations that back ends implement. Everything else is composed of these."""

# ruff: noqa: F403
from mstrain.core.primitives.contraction import *
from mstrain.core.primitives.convolution import *
from mstrain.core.primitives.elementwise import *
from mstrain.core.primitives.lookup import *
from mstrain.core.primitives.movement import *
from mstrain.core.primitives.reduction import *

__all__ = [name for name, value in dict(globals()).items() if callable(value)]
