"""Attention against its formula in float64."""

import sys

import numpy as np
import pytest

from mstrain import Tensor, nn, ops, set_seed
from mstrain.errors import ShapeError, UsageError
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


@pytest.fixture(params=["plain", "compound"])
def form(request, monkeypatch):
    """Small inputs take the plain formula, unless told otherwise."""
    if request.param == "compound":
        monkeypatch.setattr(sys.modules["mstrain.ops.attention"], "FEWEST_TILED_KEYS", 1)


@pytest.mark.parametrize(("options", "visible"), MASKS.values(), ids=MASKS)
def test_values_and_two_derivatives(options, visible, form, mode):
    def function(query, key, value, ids):
        return ops.attention(query, key, value, **options(ids))

    def expected(query, key, value, _):
        return formula(query, key, value, visible)

    arrays = [*inputs(2, 5, 5, 4, 2, 3), SEGMENTS]
    assert_float32_close(Calling(function)(*tensors(arrays)), expected(*arrays))
    assert_derivatives_follow(function, expected, arrays)


def test_dropout_draws_what_it_would_for_the_weights(form, mode):
    arrays = inputs(2, 3, 7, 4, 2, 3)
    kept = ops.dropout(ops.ones((2, 4, 3, 7)), 0.4).asnumpy()
    set_seed(0)
    found = Calling(lambda *inputs: ops.attention(*inputs, dropout=0.4))(*tensors(arrays))
    assert_float32_close(found, formula(*arrays, True, kept))


@pytest.mark.parametrize("offset", [-1, 0, 3])
def test_queries_stand_at_an_offset(offset, form, mode):
    def function(query, key, value, offset):
        return ops.attention(query, key, value, causal=True, offset=offset)

    arrays = inputs(1, 2, 6, 2, 1, 3)
    found = Calling(function)(*tensors(arrays), Tensor(offset))
    assert_float32_close(found, formula(*arrays, np.tri(2, 6, offset)))


def test_the_decomposition_of_long_causal_attention_agrees_with_the_kernels():
    """Float64 takes the decomposition, which leaves out the keys after each run of queries."""
    arrays = inputs(1, 515, 515, 2, 1, 4)
    gradient = ops.grad(lambda *xs: ops.sin(ops.attention(*xs, causal=True)).sum(), (0, 1, 2))
    narrow, wide = (gradient(*tensors(arrays, dtype)) for dtype in (np.float32, np.float64))
    for found, expected in zip(narrow, wide, strict=True):
        assert_float32_close(found, expected.asnumpy())


def test_the_layer_gives_the_same_whether_or_not_it_shows_its_weights(mode):
    layer = nn.MultiheadAttention(8, 2, 0.2, batch_first=True, causal=True).set_train()
    x, padding = Tensor(normal(2, 40, 8), np.float32), Tensor(np.arange(40) >= [[40], [25]])
    set_seed(1)
    expected, _ = layer(x, x, x, padding)
    set_seed(1)
    assert_float32_close(layer(x, key_padding_mask=padding), expected.asnumpy())


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        (3, {}, "4 heads cannot share 3 groups"),
        (2, {"key_mask": Tensor(np.ones((1, 2)))}, r"key_mask must be \(1, 5\)"),
        (2, {"segments": Tensor([[1] * 5])}, r"segments must be \(1, 2\)"),
        (2, {"offset": 2}, "only with causal"),
    ],
)
def test_mistakes_are_named(groups, options, message):
    with pytest.raises((ShapeError, UsageError), match=message):
        ops.attention(*tensors(inputs(1, 2, 5, 4, groups, 3)), **options)
