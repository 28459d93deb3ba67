"""Replace a slice whose place is known only when the graph runs."""

from __future__ import annotations

from typing import Any

from mstrain.core import primitives as p
from mstrain.core.compound import Compound
from mstrain.core.dtypes import int32
from mstrain.core.shapes import Shape, Spec, with_size
from mstrain.core.sharding_rules import Labels, all_but
from mstrain.core.tensor import Tensor


class UpdateSlice(Compound):
    """`x` with `values` from `start` on along `axis`. What would fall outside is left out.

    The compiler writes only the slice, if `x` is a variable that nothing else reads.
    """

    is_lowered = True

    def infer(self, x: Tensor, values: Tensor, start: Tensor, *, axis: int) -> Spec:
        return x.spec

    def decomposed(self, x: Tensor, values: Tensor, start: Tensor, *, axis: int) -> Tensor:
        rows = p.iota(size=x.shape[axis], dtype=int32) - start
        inside = (rows >= 0) & (rows < values.shape[axis])
        moved = p.gather(values, p.where(inside, rows, 0), axis=axis)
        return p.where(inside.reshape(with_size((1,) * x.ndim, axis, -1)), moved, x)

    def labels(self, result: Shape, /, *inputs: Shape, **params: Any) -> Labels:
        term = all_but(len(result), params["axis"])
        return Labels([term, term, ()], term)


update_slice = UpdateSlice("update_slice")
