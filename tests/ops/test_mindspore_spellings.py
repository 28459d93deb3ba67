"""Positional arguments mean what they do in MindSpore 2.10, or are refused."""

import numpy as np
import pytest

from mstrain import Tensor, float16, float32, grad, ops
from mstrain.errors import UsageError
from tests.formula_checks import Calling

X = Tensor([[1.0, 2.0, 6.0], [4.0, 3.0, 0.0]])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.sum(1, float32) - x[:, 0], np.float32([8, 3])),
        (lambda x: x.sum(1, float16), np.float16([9, 7])),
        (lambda x: x.sum(1, None, True), np.float32([[9], [7]])),
        (lambda x: x.sum(1, True), np.float32([[9], [7]])),
        (lambda x: (x > 2).sum(0, "int32"), np.int32([1, 1, 1])),
        (lambda x: x[None].flatten(1), np.float32([[1, 2, 6, 4, 3, 0]])),
        (lambda x: x[:, :1].broadcast_to((1, -1, 2)), np.float32([[[1, 1], [4, 4]]])),
        (lambda x: x.transpose(1, 0)[0], np.float32([1, 4])),
        (lambda x: x.transpose((0, 1)).permute(0, 1)[0], np.float32([1, 2, 6])),
        (lambda x: x.max(1), np.float32([6, 4])),
        (lambda x: x.min(1)[:1] + x.max(axis=1)[0], np.float32([7])),
        (grad(lambda x: x.max(1) * 2), np.float32([[0, 0, 2], [2, 0, 0]])),
    ],
)
def test_results(function, expected, mode):
    np.testing.assert_array_equal(Calling(function)(X).asnumpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x.transpose(0, 1), "swapaxes"),
        (lambda x: x.transpose(-2, -1), "swapaxes"),
        (lambda x: x.max(1)[0], r"x\.max\(axis=n\)"),
        (lambda x: [*x.min(1, True)], r"ops\.min"),
        (lambda x: x.mean(1, float16), "astype"),
    ],
)
def test_refusals(function, advice, mode):
    with pytest.raises(UsageError, match=advice):
        Calling(function)(X)


def test_a_tensor_prints_as_its_values():
    assert f"{Tensor(1.5)} {ops.ones((2,))}" == "1.5 [1. 1.]"
