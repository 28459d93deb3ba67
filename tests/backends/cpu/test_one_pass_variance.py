import numpy as np
import pytest

from mstrain import ops
from mstrain.core.dtypes import float32, float64
from mstrain.core.primitives import moments
from tests.compiling import assert_matches_reference, compiled, kernels_of, normal


def exact_product(x):
    return x @ np.eye(24, dtype=float32)


def mean_and_variance(x):
    pivot, _, residual, variance = moments(exact_product(x), [0])
    return pivot + residual, variance


@pytest.mark.parametrize("offset", [0, 30, 10_000])
def test_one_pass_keeps_the_digits_of_two(offset):
    x = normal(5000, 24) + float32.type(offset)
    mean, variance = compiled(mean_and_variance, x)
    np.testing.assert_allclose(mean[0], x.mean(0, float64), rtol=2e-7, atol=1e-7)
    np.testing.assert_allclose(variance[0], x.var(0, float64), rtol=2e-6)
    kernels = kernels_of(mean_and_variance, x)
    assert sum(np.prod(each.shape) == x.size and each.kind != "matmul" for each in kernels) <= 1


def test_a_large_constant_has_no_negative_variance():
    x = np.broadcast_to(np.geomspace(1, 1e9, 24, dtype=float32), (5000, 24))
    _, variance = compiled(mean_and_variance, x)
    assert (variance >= 0).all()
    assert (np.sqrt(variance) <= x[0] * np.finfo(float32).eps).all()


def test_infinities_and_nans_give_what_two_passes_do():
    x, centre = normal(5000, 24), np.tile(np.float32([1, 0, -1, np.inf]), (1, 6))
    x[3, :4], x[4, 4:7], x[5, 8:12] = np.inf, -np.inf, np.nan
    x[6, 12:15], x[7, 12:15] = np.inf, -np.inf

    def sums(x, centre):
        deviations = x + exact_product(ops.zeros(x.shape)) - centre
        return deviations.sum(0), (deviations * deviations).sum(0)

    assert_matches_reference(sums, x, centre)
