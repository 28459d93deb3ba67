"""Attention against its formula in float64."""

import numpy as np
import pytest

from mstrain import ops
from tests.formula_checks import (
    Calling,
    assert_derivatives_follow,
    assert_float32_close,
    normal,
    tensors,
)


def formula(query, key, value, visible, kept=1.0):
    """`visible` broadcasts to (batch, heads, queries, keys)."""
    key, value = (np.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    powers = np.exp(np.einsum("bqhf,bkhf->bhqk", query, key) / query.shape[-1] ** 0.5) * visible
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhf->bqhf", weights * kept, value)


def inputs(batch, queries, keys, heads, groups, features):
    shapes = (queries, heads), (keys, groups), (keys, groups)
    return [normal(batch, *shape, features, seed=n) for n, shape in enumerate(shapes)]


SEGMENTS = np.array([[1, 1, 2, 2, 2], [3, 3, 3, 0, 0]])
EARLIER = np.tri(5, dtype=bool)
SAME = ((SEGMENTS[:, :, None] == SEGMENTS[:, None]) & (SEGMENTS[:, None] > 0))[:, None]
MASKS = {
    "none": (lambda _: {}, True),
    "causal": (lambda _: {"causal": True}, EARLIER),
    "padded": (lambda ids: {"key_mask": ids}, (SEGMENTS > 0)[:, None, None]),
    "packed": (lambda ids: {"segments": ids, "causal": True}, SAME & EARLIER),
}


@pytest.mark.parametrize(("options", "visible"), MASKS.values(), ids=MASKS)
def test_values_and_two_derivatives(options, visible, mode):
    def function(query, key, value, ids):
        return ops.attention(query, key, value, **options(ids))

    def expected(query, key, value, _):
        return formula(query, key, value, visible)

    arrays = [*inputs(2, 5, 5, 4, 2, 3), SEGMENTS]
    assert_float32_close(Calling(function)(*tensors(arrays)), expected(*arrays))
    assert_derivatives_follow(function, expected, arrays)
