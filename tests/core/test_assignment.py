"""`x[key] = y` against NumPy, and what it must leave alone."""

import numpy as np
import pytest

from mstrain import Parameter, Tensor, grad, jit, nn, ops
from mstrain.errors import TraceError, UsageError
from tests.formula_checks import Calling, assert_derivatives_follow, normal

CUBE = normal(3, 4, 5)
KEYS = [
    1,
    (slice(None), slice(3, None, -2), -1),
    (..., None, slice(1, 3)),
    slice(2, 2),
    [2, 0, 2, 2],
    (slice(None), [[0, 3], [3, 1]], [4, 4]),
    CUBE[..., 0] > 0,
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_values_and_derivatives(key, mode):
    def changed(x, value):
        y = x * x
        before = y * y
        y[key] = value
        return y * before

    value = normal(*CUBE[key].shape, seed=1)
    found = Calling(changed)(Tensor(CUBE), Tensor(value))
    np.testing.assert_allclose(found.asnumpy(), changed(CUBE, value))
    assert_derivatives_follow(changed, changed, [CUBE / 2, value / 2])


def test_computed_positions_and_masks(mode):
    def changed(x, places):
        y = Tensor(np.zeros(4, np.float32))
        y[places] = x
        y[y < 0] = 9
        y[2:] += 1
        return y

    found = Calling(changed)(Tensor([1.0, -2.0, 3.0, 4.0]), Tensor([3, 1, -1, 7]))
    assert found.tolist() == [0, 9, 1, 4]


def test_a_differentiated_argument_may_be_assigned_into(mode):
    def function(x):
        squares = x * x
        x[0] = 0
        return squares + 10 * x

    x = Tensor([1.0, 2.0])
    assert (grad(function)(x).tolist(), x.tolist()) == ([2, 14], [1, 2])


def test_a_graph_follows_an_assignment_into_its_constant(mode):
    mask = ops.ones(2)
    masked = jit(lambda x: x * mask)
    assert masked(ops.ones(2)).tolist() == [1, 1]
    mask[0] = 0
    assert masked(ops.ones(2)).tolist() == [0, 1]


def test_a_parameter_takes_an_assignment_in_either_mode(mode):
    class Tally(nn.Cell):
        def __init__(self):
            super().__init__()
            self.counts = Parameter([0, 0], requires_grad=False)

        def construct(self, which):
            self.counts[which] += 1

    tally = Tally()
    for which in 1, 0, 1:
        tally(Tensor(which))
    assert tally.counts.tolist() == [1, 2]


def test_what_would_be_lost_is_refused():
    kept = ops.zeros((2, 2))
    with pytest.raises(UsageError, match=r"x\[i, j\]"):
        kept[0][1] = 1
    for function in lambda x: x.__setitem__(0, 1), lambda x: kept.__setitem__(0, x):
        with pytest.raises(TraceError, match="outlives the call"):
            jit(function)(ops.zeros(2))
    assert not kept.any()
