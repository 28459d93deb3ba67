"""The cross-entropy of a dense layer's logits, against its formula in float64."""

import numpy as np

from mstrain import ops
from tests.formula_checks import (
    Calling,
    assert_derivatives_follow,
    assert_float32_close,
    normal,
    tensors,
)


def log_likelihoods(hidden, weight, labels, bias):
    logits = hidden @ weight.T + bias
    chosen = np.take_along_axis(logits, labels.clip(0)[..., None], -1)[..., 0]
    return np.where(labels == -100, 0, chosen - np.log(np.exp(logits).sum(-1)))


SMALL = [normal(2, 3, 4), normal(5, 4), np.array([[4, -100, 0], [2, 2, -100]]), normal(5)]


def test_values_and_two_derivatives(mode):
    def expected(*arrays):
        return -log_likelihoods(*arrays).sum() / 4

    assert_float32_close(Calling(ops.dense_cross_entropy)(*tensors(SMALL)), expected(*SMALL))
    assert_derivatives_follow(ops.dense_cross_entropy, expected, SMALL)


def test_each_token_has_a_likelihood_and_a_best_class(mode):
    hidden, weight, labels, bias = SMALL
    found, best = Calling(ops.dense_log_likelihood)(*tensors(SMALL))
    assert_float32_close(found, log_likelihoods(*SMALL))
    assert best.tolist() == np.where(labels < 0, 0, (hidden @ weight.T + bias).argmax(-1)).tolist()
