"""How values lie in memory and are rounded. In registers a 16-bit float is a float32."""

from __future__ import annotations

import numpy as np

from mstrain.backends.cpu.codegen.values import Value
from mstrain.backends.cpu.machine import Machine
from mstrain.core.dtypes import (
    DType,
    bfloat16,
    float16,
    float32,
    int16,
    int32,
    uint32,
    widened,
)

_STORED_AS = {bfloat16: int16, float16: int16}

# float16 beside float32
FEWER_BITS = 13
REBIASED = (127 - 15) << 23
SMALLEST_NORMAL, SMALLEST, LARGEST = 2.0**-14, 2.0**-24, 65504.0
INFINITE_HALF, INFINITE_SINGLE = 0x7C00, 0x7F800000


def memory_dtype(dtype: DType) -> DType:
    return _STORED_AS.get(dtype, dtype)


def from_memory(stored: Value, dtype: DType, machine: Machine) -> Value:
    if dtype == bfloat16:
        return (stored.to(uint32) << 16).bits_as(float32)
    if dtype != float16:
        return stored.to(dtype)
    if machine.converts_float16:
        return stored.bits_as(float16).to(float32)
    size = stored.to(int32) & 0x7FFF
    bits = (size << FEWER_BITS) + REBIASED
    normal = (size < INFINITE_HALF).choose(bits, bits | INFINITE_SINGLE).bits_as(float32)
    magnitude = (size < 0x400).choose(size.to(float32) * SMALLEST, normal)
    return (stored < 0).choose(-magnitude, magnitude)


def to_memory(value: Value, dtype: DType, machine: Machine) -> Value:
    """Convert to the dtype's form in memory. `value` must be rounded to `dtype` already."""
    if dtype == bfloat16:
        value = value.bits_as(uint32) >> 16
    elif dtype == float16 and machine.converts_float16:
        value = value.to(float16).bits_as(int16)
    elif dtype == float16:
        magnitude = value.intrinsic("fabs")
        normal = ((magnitude.bits_as(int32) - REBIASED) >> FEWER_BITS).at_most(INFINITE_HALF)
        size = (magnitude < SMALLEST_NORMAL).choose((magnitude / SMALLEST).to(int32), normal)
        value = value.differs(value).choose(0x7E00, size | (value.bits_as(int32) >> 16 & 0x8000))
    return value.to(memory_dtype(dtype))


def rounded(value: Value, dtype: DType, machine: Machine) -> Value:
    """The nearest value of `dtype`, as registers hold it."""
    value = value.to(widened(dtype))
    if dtype == bfloat16 and machine.has("avx512bf16") and value.lanes % machine.lanes(dtype) == 0:
        return from_memory(value.to_bfloat16_bits(), dtype, machine)
    if dtype == bfloat16:
        bits = value.bits_as(uint32)
        to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
        return value.differs(value).choose(np.nan, to_even.bits_as(float32))
    if dtype != float16:
        return value
    if machine.converts_float16:
        return value.to(float16).to(float32)
    # Adding a power of two that is 13 binades larger pushes the surplus bits out.
    magnitude = value.intrinsic("fabs").at_most(2 * LARGEST)
    binade = (magnitude.bits_as(int32) & INFINITE_SINGLE).bits_as(float32)
    pusher = binade.at_least(SMALLEST_NORMAL) * 2.0**FEWER_BITS
    nearest = (magnitude + pusher) - pusher
    return (nearest > LARGEST).choose(np.inf, nearest).intrinsic("copysign", value)
