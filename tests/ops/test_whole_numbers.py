"""Formulas on integer tensors, such as pixels, in which nothing may wrap around."""

import numpy as np
import pytest

from mstrain import Tensor, int64, ops
from tests.formula_checks import Calling

FORMULAS = {
    "ceil": ops.ceil,
    "sign": ops.sign,
    "erf": ops.erf,
    "softmax": ops.softmax,
    "log_softmax": ops.log_softmax,
    "softplus": ops.softplus,
    "gelu": lambda x: ops.gelu(x) + ops.gelu(x, "tanh"),
    "logsumexp": lambda x: ops.logsumexp(x, 0),
    "vector_norm": ops.vector_norm,
    "mse_loss": lambda x: ops.mse_loss(x, x[::-1]),
    "l1_loss": lambda x: ops.l1_loss(x, x[::-1]),
    "bce": lambda x: ops.binary_cross_entropy_with_logits(x, ops.full(4, 0.25)),
    "cross_entropy": lambda x: ops.cross_entropy(x, Tensor(1)),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("values", [np.uint8([0, 3, 17, 200]), np.int8([-128, -12, 1, 127])])
def test_integers_give_what_float64_gives(name, values, mode):
    function = FORMULAS[name]
    expected = function(Tensor(values.astype(np.float64))).asnumpy()
    np.testing.assert_allclose(Calling(function)(values).asnumpy(), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("exponent", [0, 1, 4, 5, 39])
def test_a_whole_power_of_an_integer_is_exact(exponent, mode):
    result = Calling(lambda x: x**exponent)(Tensor([3, -2]))
    assert (result.dtype, result.tolist()) == (int64, [3**exponent, (-2) ** exponent])
