"""Random numbers that depend only on the seed, a counter and the element's logical index.

Every mode, device, layout and sharding therefore draws the same values.
"""

from math import prod
from typing import Any, TypeVar

import numpy as np

from mstrain.core import primitives
from mstrain.core.dtypes import float32, uint32
from mstrain.core.parameter import Parameter
from mstrain.core.scope import scope
from mstrain.core.shapes import Shape
from mstrain.core.tensor import Tensor
from mstrain.errors import UsageError

RANDOM_BITS = 24
Words = TypeVar("Words", bound=Any)
"""Unsigned 32-bit integers: a tensor, or a value in a kernel that is being emitted."""

key = Parameter(np.uint32(0), "random.key", requires_grad=False)
counter = Parameter(np.uint32(0), "random.counter", requires_grad=False)
"""How many draws have been made since the seed was set."""

_weights = np.random.default_rng()


def set_seed(seed: int) -> None:
    """Fix the initial weights of cells made from now on, and all later draws such as dropout."""
    global _weights
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"a seed is a whole number from 0 up, not {seed!r}")
    weights, draws = np.random.SeedSequence(seed).spawn(2)
    _weights = np.random.default_rng(weights)
    key.set_data(draws.generate_state(1)[0])
    counter.set_data(0)


def weight_generator() -> np.random.Generator:
    """The host generator from which initializers draw."""
    return _weights


def uniform(shape: Shape) -> Tensor:
    """A new draw of float32 values in [0, 1), each a multiple of 2**-24."""
    start, salt = new_draw(shape)
    return uniform_at(primitives.iota(size=prod(shape), dtype=uint32).reshape(shape) + start, salt)


def new_draw(shape: Shape) -> tuple[Tensor, Tensor]:
    """Begin a draw. Return the position of its first element, and its salt."""
    start = stream = _scramble(_scramble(counter) + key)
    counter.set_data(counter + 1)
    if (rows := scope.micro_batch) and shape and shape[0] % len(rows) == 0:
        start = stream + prod(shape) // len(rows) * rows.start % 2**32
    return start, _scramble(stream ^ key)


def uniform_at(positions: Tensor, salt: Tensor) -> Tensor:
    with scope.changed(precision=None):
        return random_bits(positions, salt).astype(float32) * 2.0**-RANDOM_BITS


def random_bits(positions: Words, salt: Words) -> Words:
    # Keying both rounds keeps one draw from being a shifted copy of another.
    bits: Words = _scramble(_scramble(positions) ^ salt) >> (32 - RANDOM_BITS)
    return bits


def _scramble(bits: Words) -> Words:
    """A bijection in which each input bit flips half the output bits (MurmurHash3's constants)."""
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ (bits >> shift)) * multiplier
    scrambled: Words = bits ^ (bits >> 16)
    return scrambled


set_seed(0)
