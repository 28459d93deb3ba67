"""Compound operations on the GPU."""

import numpy as np

from mstrain import Parameter, ops
from mstrain.core.dtypes import float32, float64, int32
from tests.backends.cpu.test_attention import arrays_of, with_gradients
from tests.backends.gpu.checks import FEW_THREADS, assert_all_match
from tests.compiling import compiled, normal


def test_attention_and_its_gradients(gpu):
    *floats, ids = arrays_of(2, 33, 33, 2, 1, 5)
    function = with_gradients(lambda ids: {"segments": ids, "causal": True})
    arrays = [*(x.astype(float64) for x in floats), ids]
    assert_all_match(gpu(threads=FEW_THREADS), [("attention", function, arrays)])


def test_a_slice_is_written_in_place(gpu):
    cache, values = Parameter(np.zeros((2, 6, 1, 3), float32)), normal(2, 2, 1, 3)

    def write(values, start):
        return ops.write_slice(cache, values, start, axis=1).sum()

    compiled(write, values, np.array(3, int32), executor=gpu(threads=FEW_THREADS))
    np.testing.assert_array_equal(cache.asnumpy(), np.pad(values, [(0, 0), (3, 1), (0, 0), (0, 0)]))
