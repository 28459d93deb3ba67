import numpy as np
import pytest

from mstrain import Tensor, context, nn, ops, set_seed


def test_dropout_drops_its_share_afresh_and_rescales_the_rest(mode):
    dropout, x = nn.Dropout(p=0.2).set_train(), ops.ones((200, 100))
    first, second = dropout(x).asnumpy(), dropout(x).asnumpy()
    assert set(np.unique(first)) == {0, 1.25}
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.04, abs=0.005)


def test_dropout_does_nothing_in_evaluation(mode):
    assert nn.Dropout(p=0.9)(Tensor([1.0, 2.0])).tolist() == [1, 2]


def test_dropout_of_everything_gives_zeros():
    assert nn.Dropout(p=1.0).set_train()(Tensor([1.0, 2.0])).tolist() == [0, 0]


def test_dropout_draws_alike_in_both_modes():
    results = []
    for mode in context.GRAPH_MODE, context.PYNATIVE_MODE:
        context.set_context(mode=mode)
        set_seed(3)
        results.append(nn.Dropout().set_train()(ops.ones((64,))).tolist())
    assert results[0] == results[1]


def test_both_derivatives_of_dropout_use_the_forward_mask(mode):
    dropout = nn.Dropout(p=0.5).set_train()
    slope = ops.grad(lambda x: dropout(x) ** 2)
    slopes, curvatures = ops.value_and_grad(slope)(ops.full((64,), 3.0))
    assert set(zip(slopes.tolist(), curvatures.tolist(), strict=True)) == {(0, 0), (24, 8)}
