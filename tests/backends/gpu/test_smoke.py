"""One mechanism at a time, from the simplest on, so that a first failure names its cause."""

from functools import partial

import numpy as np
import pytest

from mstrain import Parameter, ops
from mstrain.core import primitives as p
from mstrain.core.dtypes import bfloat16, float32
from tests.backends.gpu.checks import assert_all_match
from tests.backends.gpu.test_rewrites import (
    attention_and_gradients,
    calls_of,
    layer_arrays,
    operands,
    two_layers,
)
from tests.compiling import graph_of, normal


def test_a_kernel_runs(gpu):
    assert_all_match(gpu(), [("kernel", lambda x: (x * 2, x.max(1)), [normal(40, 300)])])


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_cublaslt_multiplies(gpu, dtype):
    arrays = normal(16, 32, dtype=dtype), normal(32, 24, dtype=dtype)
    assert_all_match(gpu(), [("product", p.matmul, arrays)])


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_cudnn_convolves(gpu, dtype):
    arrays = normal(2, 8, 6, 6, dtype=dtype), normal(8, 8, 3, 3, dtype=dtype)
    assert_all_match(gpu(), [("convolution", ops.conv2d, arrays)])


def test_a_step_is_captured_and_replayed(gpu):
    total, x = Parameter(np.zeros((8, 8), float32)), np.eye(8, dtype=float32)

    def step(x):
        total.set_data(total + p.matmul(x, x))
        return total.sum()

    program = gpu().compile(graph_of(step, [x]))
    assert [float(np.asarray(program([x])[0])) for _ in range(4)] == [8, 16, 24, 32]


def test_the_libraries_offer_epilogues(gpu):
    calls = calls_of(gpu(), two_layers, *layer_arrays(bfloat16))
    assert ["bias" in call for call in calls] == [True, True]


def test_the_libraries_offer_attention(gpu):
    calls = calls_of(gpu(), partial(attention_and_gradients, causal=True), *operands(bfloat16))
    assert ["cuDNN" in call for call in calls] == [True, True]
