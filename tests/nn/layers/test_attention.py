import numpy as np
import pytest

from mstrain import Tensor, float32, nn, ops
from tests import formulas
from tests.formula_checks import assert_float32_close, normal, randomize, tensors

QUERY, KEY, VALUE = normal(2, 3, 4), normal(2, 5, 4), normal(2, 5, 4, seed=1)
PADDING = np.array([[0, 0, 0, 1, 1], [1, 0, 0, 0, 0]], bool)


def hiding(mask):
    return np.where(mask, -np.inf, 0)


@pytest.mark.parametrize(
    ("pairs", "added"),
    [
        (np.eye(3, 5, dtype=bool), hiding(np.eye(3, 5))),
        (hiding(np.eye(3, 5)) + normal(3, 5), hiding(np.eye(3, 5)) + normal(3, 5)),
        (normal(4, 3, 5), normal(4, 3, 5).reshape(2, 2, 3, 5)),
    ],
    ids=["bool", "float", "per head"],
)
def test_masked_cross_attention_with_time_first(pairs, added, mode):
    cell = nn.MultiheadAttention(4, 2)
    parameters = randomize(cell, float32)
    added = added + hiding(PADDING)[:, None, None]
    expected, expected_weights = formulas.attention(QUERY, KEY, VALUE, parameters, 2, added)
    inputs = [x.swapaxes(0, 1) for x in tensors([QUERY, KEY, VALUE])]
    padding, pairs = tensors([PADDING, pairs])
    found, weights = cell(*inputs, key_padding_mask=padding, attn_mask=pairs)
    assert_float32_close(found, expected.swapaxes(0, 1))
    assert_float32_close(weights, expected_weights.mean(1))


def test_values_default_to_the_keys(mode):
    cell = nn.MultiheadAttention(4, 2, batch_first=True)
    expected, _ = formulas.attention(QUERY, KEY, KEY, randomize(cell, float32), 2)
    assert_float32_close(cell(*tensors([QUERY, KEY])), expected)


def test_a_query_that_sees_no_key_gets_no_weights_and_makes_no_nan(mode):
    cell, x = nn.MultiheadAttention(4, 2, batch_first=True, causal=True), Tensor(KEY, float32)
    _, weights = cell(x, x, x, Tensor(PADDING))
    np.testing.assert_allclose(weights.sum(2).asnumpy(), [[1] * 5, [0, 1, 1, 1, 1]], atol=1e-6)
    gradient = ops.grad(cell)(x, key_padding_mask=Tensor(PADDING))
    assert np.isfinite(gradient.asnumpy()).all()


def test_dropout_thins_the_weights_only_in_training():
    cell, x = nn.MultiheadAttention(4, 1, dropout=0.5, batch_first=True), Tensor(KEY, float32)
    whole, thinned = (cell.set_train(flag)(x, x, x)[1].asnumpy() for flag in (False, True))
    assert 0 < (thinned == 0).mean() < 1
    np.testing.assert_array_equal(thinned, np.where(thinned == 0, 0, 2 * whole))


@pytest.mark.parametrize(("queries", "keys"), [(777, 777), (530, 300), (530, 600)])
def test_long_causal_attention_in_runs_is_that_of_the_whole(queries, keys, mode):
    cell = nn.MultiheadAttention(4, 2, batch_first=True, causal=True)
    query, key = normal(1, queries, 4), normal(1, keys, 4, seed=1)
    future = hiding(np.triu(np.ones((queries, keys)), 1))
    expected, _ = formulas.attention(query, key, key, randomize(cell, float32), 2, future)
    assert_float32_close(cell(*tensors([query, key])), expected)
