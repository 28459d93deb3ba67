"""Judge the ordinary elements of a tensor by their own size, where outliers would hide an error."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.parity.checks.tensors import Check
from mstrain.parity.checks.tolerances import NOISE_MARGIN

QUARTILES = 8
"""An element is an outlier if it is this many times the upper quartile of the nonzero sizes."""
SAMPLE = 4096


@np.errstate(all="ignore")
def judged_by_element(check: Check, tested: Array, trusted: Array, noise: Array | float) -> Check:
    """Return the check of the worst element, if that fails. `noise` is given for each element."""
    sample = np.abs(trusted.flat[np.random.default_rng(0).integers(trusted.size, size=SAMPLE)])
    if not (sample := sample[(sample > 0) & np.isfinite(sample)]).size:
        return check
    scales = np.maximum(np.abs(trusted), QUARTILES * np.quantile(sample, 0.75))
    differences = np.abs(tested - trusted)
    allowed = np.maximum(check.atol + check.rtol * scales, NOISE_MARGIN * noise)
    if not (fails := differences > allowed).any():
        return check
    worst = np.unravel_index(np.where(fails, differences / scales, 0).argmax(), fails.shape)
    return replace(
        check,
        difference=float(differences[worst]),
        magnitude=float(scales[worst]),
        index=tuple(map(int, worst)),
        values=(float(tested[worst]), float(trusted[worst])),
    )
