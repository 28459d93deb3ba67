"""Range analysis of a kernel's 64-bit integers, which are mostly offsets.

A GPU computes far faster in 32 bits, and loads a vector only from an aligned address.
"""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from mstrain.compiler.kernel import Access, Instruction, Kernel
from mstrain.compiler.kernels.split_reduction import part_count
from mstrain.core.dtypes import int64


class Span(NamedTuple):
    """Multiples of `step` from `low` to `high`."""

    low: int
    high: int
    step: int = 1

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def is_narrow(self) -> bool:
        return self.magnitude < 2**31


ANY = Span(-(2**63), 2**63 - 1)


def spans_of(kernel: Kernel) -> list[Span]:
    """Return each instruction's range, which is ANY unless it is an int64."""
    spans: list[Span] = []
    for instruction in kernel.body:
        operands = [spans[arg] for arg in instruction.args]
        span = _span(kernel, instruction, operands) if instruction.dtype == int64 else ANY
        spans.append(span if ANY.low <= span.low and span.high <= ANY.high else ANY)
    return spans


def reach(kernel: Kernel, access: Access) -> int:
    """Bounds the access's position, and every partial sum on the way to it."""
    moves = zip(access.strides, kernel.extents, strict=True)
    return abs(access.offset) + sum(abs(stride) * (extent - 1) for stride, extent in moves)


def _span(kernel: Kernel, instruction: Instruction, operands: list[Span]) -> Span:
    attribute = instruction.attribute
    match instruction.op, operands:
        case "constant", _:
            return Span(instruction.number, instruction.number, abs(instruction.number))
        case "part", _:
            return Span(0, part_count(kernel) - 1)
        case "index", _:
            step = gcd(attribute.offset, *attribute.strides)
            return Span(-reach(kernel, attribute), reach(kernel, attribute), step)
        case "quotient", [a]:
            return Span(0, a.high // attribute)
        case "add", [a, b]:
            return Span(a.low + b.low, a.high + b.high, gcd(a.step, b.step))
        case "sub", [a, b]:
            return Span(a.low - b.high, a.high - b.low, gcd(a.step, b.step))
        case "mul", [a, b]:
            corners = [x * y for x in a[:2] for y in b[:2]]
            return Span(min(corners), max(corners), a.step * b.step)
        case "maximum" | "minimum", [a, b]:
            pick = max if instruction.op == "maximum" else min
            return Span(pick(a.low, b.low), pick(a.high, b.high), gcd(a.step, b.step))
        case "where", [_, a, b]:
            return Span(min(a.low, b.low), max(a.high, b.high), gcd(a.step, b.step))
    return ANY
