"""How far two correct results may lie apart. docs/comparing.md gives the reasons."""

from typing import NamedTuple

import numpy as np

from mstrain.core.dtypes import FLOATS, Array, DType, bfloat16, float16, float32, float64, widened

LAST_PLACE = {float64: 2.0**-52, float32: 2.0**-23, float16: 2.0**-10, bfloat16: 2.0**-7}
RELATIVE = {float64: 1e-10, float32: 1e-4, float16: 2.0**-8, bfloat16: 2.0**-5}
"""As a share of a tensor's largest element. For the halves, four units in the last place."""
JITTER = {float64: 2.0**-40, float32: 2.0**-17, float16: 2.0**-10, bfloat16: 2.0**-7}
"""By how much values are perturbed to measure what rounding can do to a result."""
FINE_JITTER = 2.0**-22
"""Two float32 units in the last place: enough to make every rounding come out anew."""
NOISE_MARGIN = 4
"""A difference of up to this many times the effect of that perturbation counts as rounding."""
MIXED_MARGIN = 2
"""A half result holds all its rounding against float32, but only a part against another half."""
FLOAT16_QUANTUM = float(np.finfo(float16).smallest_subnormal)


class Tolerances(NamedTuple):
    """A tensor passes if no element is further than `atol + rtol * scale` from its twin."""

    rtol: float | None = None
    """None follows the dtype."""
    atol: float = 0.0


def narrowest(*dtypes: DType | None) -> DType | None:
    """The float dtype with the fewest digits, if there is any."""
    floats = [dtype for dtype in dtypes if dtype is not None and dtype in FLOATS]
    return max(floats, key=RELATIVE.__getitem__, default=None)


@np.errstate(all="ignore")
def perturbed(values: Array, share: float, generator: np.random.Generator) -> Array:
    """Each element moved at random by up to this share of itself. Zeros stay."""
    wide = values.astype(widened(values.dtype), copy=False)
    reach = np.abs(wide) * share
    if values.dtype == float16:  # below the normal range, rounding is absolute
        reach = np.where(wide == 0, 0, np.maximum(reach, FLOAT16_QUANTUM))
    moved = wide + reach * (2 * generator.random(values.shape, np.float32) - 1)
    return np.where(np.isfinite(wide), moved, wide).astype(values.dtype, copy=False)
