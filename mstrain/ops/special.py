"""The error function, as a polynomial that any back end can run and differentiate."""

import math
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from mstrain.core import Tensor, float64, primitives
from mstrain.core.dispatch import as_float
from mstrain.core.precision import composite

__all__ = ["erf", "erfc"]

LARGEST_FITTED = 26.0  # erfc underflows float64 just beyond this
PIVOT = 3.0
SERIES_BELOW = 0.5  # nearer to zero, 1 - erfc(x) would cancel


@composite
def erfc(input: Tensor) -> Tensor:
    """1 - erf(x), with a small relative error far into the tail."""
    input = as_float(input)
    negative = input < 0
    z = primitives.where(negative, -input, input)  # unlike abs, this has a slope at 0
    nearness = PIVOT / (z + PIVOT)
    series = _polynomial(2 * nearness - 1, _coefficients(22 if input.dtype == float64 else 10))
    tail = primitives.exp(-(z * z)) * nearness * series
    return primitives.where(negative, 2 - tail, tail)


@composite
def erf(input: Tensor) -> Tensor:
    """The error function, with a small relative error everywhere."""
    input = as_float(input)
    is_small = abs(input) < SERIES_BELOW
    x = primitives.where(is_small, input, 0)
    terms = range(12 if input.dtype == float64 else 6, -1, -1)
    taylor = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in terms]
    return primitives.where(is_small, x * _polynomial(x * x, taylor), 1 - erfc(input))


def _polynomial(x: Tensor, highest_first: list[float]) -> Tensor:
    total = x * highest_first[0] + highest_first[1]
    for coefficient in highest_first[2:]:
        total = x * total + coefficient
    return total


@cache
def _coefficients(degree: int) -> list[float]:
    """exp(z^2) erfc(z) / t in powers of 2t - 1, highest first, where t = PIVOT / (z + PIVOT)."""

    def flattened(centred: float) -> float:
        nearness = (centred + 1) / 2
        z = PIVOT / nearness - PIVOT
        return math.exp(z * z) * math.erfc(z) / nearness

    domain = [2 * PIVOT / (LARGEST_FITTED + PIVOT) - 1, 1]
    fit = Chebyshev.interpolate(np.vectorize(flattened), degree, domain).convert(domain=[-1, 1])
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(fit.coef)[::-1]]
