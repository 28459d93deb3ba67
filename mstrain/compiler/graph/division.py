"""NumPy's floor division, modulo and shift, decomposed into the C-like operations of hardware.

The CPU, the GPU and ONNX all use this decomposition, so each only has to emit the three primitives
here. These are undefined for an integer divisor of 0 or -1, and for a shift beyond the width.
"""

from __future__ import annotations

import numpy as np

from mstrain.compiler.graph.rewrite import Rule
from mstrain.core import primitives as p
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import FLOATS, widened
from mstrain.core.tensor import Tensor


class CLike(p.Elementwise):
    has_kernels = False


c_div = CLike("c_div", lambda a, b: (a - np.fmod(a, b)) // b)
c_fmod = CLike("c_fmod", np.fmod)
c_shift = CLike("c_shift", np.right_shift)


def _divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dtype, a, b = a.dtype, a.astype(widened(a.dtype)), b.astype(widened(b.dtype))
    if dtype in FLOATS:
        remainder = c_fmod(a, b)
        nearly_whole = (a - remainder) / b
        whole = p.floor(nearly_whole)
        quotient = p.where(b == 0, a / b, p.where(nearly_whole - whole > 0.5, whole + 1, whole))
    else:  # dividing by 0 gives 0, and by -1 wraps around
        traps = (b == 0) | (b == -1) if dtype.kind == "i" else b == 0
        divisor = p.where(traps, 1, b)
        truncated = c_div(a, divisor)
        quotient, remainder = p.where(traps, a * b, truncated), a - truncated * divisor
    rounded_up = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    return (
        p.where(rounded_up, quotient - 1, quotient).astype(dtype),
        p.where(rounded_up, remainder + b, remainder).astype(dtype),
    )


def _shift_right(a: Tensor, count: Tensor) -> Tensor:
    """A count outside the width shifts out every bit, which leaves only the sign."""
    widest = 8 * a.dtype.itemsize - 1
    fits = (count >= 0) & (count <= widest)
    shifted = c_shift(a, p.where(fits, count, widest))
    return shifted if a.dtype.kind == "i" else p.where(fits, shifted, 0)


DIVISIONS: dict[Primitive, Rule] = {
    p.floor_div: lambda a, b: _divmod(a, b)[0],
    p.mod: lambda a, b: _divmod(a, b)[1],
    p.shift_right: _shift_right,
}
