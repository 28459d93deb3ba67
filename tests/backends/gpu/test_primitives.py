from functools import partial

import numpy as np
import pytest

from mstrain import ops
from mstrain.core import Tensor
from mstrain.core import primitives as p
from mstrain.core.dtypes import FLOATS, INTEGERS, bfloat16, float16, float32, float64
from mstrain.core.executor import ReferenceExecutor
from tests.backends.gpu.checks import (
    FEW_THREADS,
    assert_all_match,
    assert_nvrtc_takes_what_ran,
    assert_same,
)
from tests.compiling import compiled, normal
from tests.loop_cases import with_gradients
from tests.primitive_cases import CASES, IDS

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -7.0, 1e-40, 1e30, -1e30, np.inf, -np.inf, np.nan]


def cases_in(dtype):
    for name, (primitive, arrays, params) in zip(IDS, CASES, strict=True):
        if dtype == float32 or any(array.dtype == float64 for array in arrays):
            with np.errstate(over="ignore"):
                arrays = [x.astype(dtype) if x.dtype == float64 else x for x in arrays]
            yield name, primitive, arrays, params


@pytest.mark.parametrize("dtype", [float32, float64, float16, bfloat16], ids=str)
def test_every_primitive_in_pynative_mode(gpu, dtype):
    def run(executor):
        return [
            executor.run(primitive, arrays, params, primitive.infer(*map(Tensor, arrays), **params))
            for _, primitive, arrays, params in cases_in(dtype)
        ]

    for (name, *_), found, expected in zip(
        cases_in(dtype), run(gpu()), run(ReferenceExecutor()), strict=True
    ):
        assert_same(name, [found], [expected])


def test_every_primitive_in_graph_mode_and_in_vectors(gpu):
    cases = cases_in(float32)
    functions = ((name, partial(op, **params), arrays) for name, op, arrays, params in cases)
    assert_all_match(gpu(threads=1), functions)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_special_floats(gpu, dtype):
    def everything(a, b):
        unary = p.relu, p.absolute, p.floor, p.sqrt, p.exp, p.log, p.log1p, p.tanh, p.sigmoid
        binary = p.maximum, p.minimum, p.div, p.mod, p.floor_div, p.power, p.less, p.equal
        casts = (a.astype(each) for each in sorted(INTEGERS, key=str))
        extremes = (a + b).max(1), p.maximum(a, b).min(0), p.minimum(a, np.inf), a * np.nan
        return [*(op(a) for op in unary), *(op(a, b) for op in binary), *casts, *extremes]

    values = np.array(SPECIAL, dtype)
    arrays = values[:, None], values[None]
    found = compiled(everything, *arrays, executor=gpu())
    expected = compiled(everything, *arrays, executor=ReferenceExecutor())
    for number, (array, wanted) in enumerate(zip(found, expected, strict=True)):
        tolerance = 4 * np.finfo(dtype).eps if wanted.dtype in FLOATS else 0
        tiny = np.finfo(dtype).smallest_subnormal
        np.testing.assert_allclose(array, wanted, tolerance, tiny, err_msg=f"result {number}")


def test_integers_wrap_around_and_never_trap(gpu):
    def everything(a, b):
        lowest = np.iinfo(a.dtype).min
        return a + b, a - b, a * b, -a, abs(a), a // b, a % b, a >> b, p.maximum(a, lowest)

    def case(dtype):
        limits = np.iinfo(dtype)
        values = np.array([limits.min, limits.max, -1, 0, 1, 7, -7]).astype(dtype)
        return dtype, everything, (values[:, None], values[None])

    assert_all_match(gpu(), map(case, INTEGERS))


def test_halves_round_after_every_operation(gpu):
    x = np.array([256.0, 1.0009765625, 3.0], float16)
    (found,) = compiled(lambda x: (x * x) / x - 1, x, executor=gpu())
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found, (x * x) / x - 1)


def test_views_feed_kernels_and_libraries_as_they_lie(gpu):
    def chain(executor):
        def run(primitive, *arrays, **params):
            spec = primitive.infer(*map(Tensor.wrap, arrays), **params)
            return executor.run(primitive, arrays, params, spec)

        turned = run(p.transpose, normal(8, 12), axes=(1, 0))
        spread = run(p.broadcast, normal(12, 1), shape=(12, 8))
        cut = run(p.strided_slice, turned, ranges=(range(1, 12), range(7, 0, -1)))
        windows = run(p.unfold, turned, axis=0, window=3, stride=2, dilation=2)
        return [
            turned,
            run(p.reshape, turned, shape=(96,)),
            run(p.reshape, turned, shape=(3, 4, 8)),
            run(p.add, turned, spread),
            run(p.contract, turned, spread, equation="km,kn->mn"),
            run(p.contract, cut, cut, equation="mk,nk->mn"),
            run(p.reduce_max, windows, axes=(2,)),
        ]

    assert_same("views", chain(gpu(threads=FEW_THREADS)), chain(ReferenceExecutor()))


def test_sorting_volumes_and_assignment(gpu):
    def assigned(x, rows):
        y = x * 2
        y[1:, ::2] = x[0, :3]
        y[rows] = x[:2] * x[2:]
        y[x > 1] = 0
        return y

    def volumes(x, weight):
        return ops.conv3d(x, weight, stride=(2, 1, 1), pad_mode="same", groups=2)

    ties, rows = np.array([[2, np.nan, -np.inf, 2, 0]], float32), np.array([3, 0], np.int32)
    cases = [
        ("sort", lambda x: (ops.argsort(x), ops.argsort(x, descending=True)), [ties]),
        ("topk", with_gradients(lambda x: ops.topk(x, 2, 0)[0]), [normal(4, 6)]),
        ("conv3d", with_gradients(volumes), [normal(2, 4, 4, 3, 3), normal(4, 2, 3, 2, 2)]),
        ("assignment", with_gradients(lambda x: assigned(x, Tensor(rows))), [normal(4, 5)]),
    ]
    assert_all_match(gpu(), cases)
    assert_nvrtc_takes_what_ran()
