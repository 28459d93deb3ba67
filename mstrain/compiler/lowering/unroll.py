"""Unroll the short loops of a reduction, such as those over a window's taps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from math import prod

from mstrain.compiler.kernel import COMBINING, Axis, Body, Kernel
from mstrain.core.dtypes import widened

MOST_INSTRUCTIONS = 160
MOST_TERMS = 25
MOST_TOTALS = 9
FEWEST_POINTS = 4096
"""Below this, longer code costs more to compile than it will save."""


def unrolled(kernel: Kernel) -> Kernel:
    """Unroll where that pays. The kernel must end in one reduction and its store."""
    if kernel.reduced[-1] or kernel.size < FEWEST_POINTS:
        return kernel
    most = MOST_INSTRUCTIONS // (len(kernel.body) - 2)
    if kernel.reduced_size <= min(most, MOST_TERMS):
        return _as_expression(kernel)
    # A value that several totals take is then loaded once for all of them.
    loads = [load.attribute.strides for load in kernel.instructions({"load"})]
    axes: list[int] = []
    for axis in reversed(range(len(kernel.extents) - 1)):
        totals = prod(kernel.extents[each] for each in (axis, *axes))
        is_shared = not kernel.reduced[axis] and any(not strides[axis] for strides in loads)
        axes += [axis] if is_shared and totals <= min(most, MOST_TOTALS) else []
    body, copies = Body(), list(_copies(kernel, axes))
    for copy in copies:
        body.extend(copy.body)
    return replace(copies[0], body=tuple(body.instructions)).coalesced()


def _as_expression(kernel: Kernel) -> Kernel:
    """Unroll the whole reduction, so that it fuses like an elementwise operation."""
    body = Body()
    copies = list(_copies(kernel, [axis for axis, flag in enumerate(kernel.reduced) if flag]))
    *_, (op, dtype, (term,), _), store = copies[0].body
    wide = widened(dtype) if op == "reduce_sum" else dtype
    terms = [body.cast(body.extend(copy.body[:-2])[term], wide) for copy in copies]
    total = reduce(partial(body.add, COMBINING[op], wide), terms)
    body.add("store", dtype, body.cast(total, dtype), attribute=store.attribute)
    return replace(copies[0], body=tuple(body.instructions)).coalesced()


def _copies(kernel: Kernel, axes: Sequence[int]) -> Iterator[Kernel]:
    """Yield a copy of the kernel for each position along these axes, which are removed."""
    every = enumerate(zip(kernel.extents, kernel.reduced, strict=True))
    others = [Axis(extent, reduced, axis) for axis, (extent, reduced) in every if axis not in axes]
    for position in product(*(range(kernel.extents[axis]) for axis in axes)):
        yield kernel.moved(dict(zip(axes, position, strict=True))).reshaped(others)
