"""The built-in sources that take one file each."""

from mstrain.core.registry import import_all

import_all(__name__)
