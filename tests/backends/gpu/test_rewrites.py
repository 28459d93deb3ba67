"""Fused attention, epilogues and padded widths: that they are used, and that they are right."""

import re
from functools import partial

import numpy as np
import pytest

from mstrain import ops
from mstrain.backends.gpu import GpuExecutor, GpuTarget, open_device
from mstrain.backends.gpu.libraries import nvrtc
from mstrain.core import primitives as p
from mstrain.core.dtypes import bfloat16, float16, float32, float64, int32
from mstrain.core.executor import ReferenceExecutor
from tests.backends.gpu.checks import FEW_THREADS, assert_all_match, assert_same
from tests.backends.gpu.test_kernels import launches_of
from tests.compiling import TOLERANCES, compiled, graph_of, normal

SEGMENTS = np.array([[1] * 25 + [2] * 10 + [0] * 5, [1] * 40], int32)
KEY_MASK = np.array([[0] * 3 + [1] * 37, [0] * 40], int32)


def present_gpu():
    return GpuExecutor(open_device(), GpuTarget())


def calls_of(executor, function, *arrays):
    kernels = executor.explain(graph_of(function, arrays), source=True).kernels
    return [each.source for each in kernels if each.kind == "call"]


def attention_and_gradients(q, k, v, seed, *mask, kind=None, **settings):
    attend = partial(ops.attention, **settings, **({kind: mask[0]} if mask else {}))
    return attend(q, k, v), *ops.grad(lambda *x: (attend(*x) * seed).sum(), (0, 1, 2))(q, k, v)


def operands(dtype, heads=4, groups=2, queries=40):
    rng = np.random.default_rng(0)
    query, key = (2, queries, heads, 16), (2, 40, groups, 16)
    return [rng.normal(size=shape).astype(dtype) for shape in (query, key, key, query)]


@pytest.mark.parametrize(
    ("arrays", "mask", "settings"),
    [
        (operands(bfloat16, 2, 2), [], {"causal": True}),
        (operands(float16, 6, 2), [], {"causal": True, "scale": 0.1}),
        (operands(float16, 3, 1, queries=7), [], {}),
        (operands(bfloat16), [SEGMENTS], {"causal": True, "kind": "segments"}),
        (operands(float16), [KEY_MASK], {"causal": True, "kind": "key_mask"}),
        (operands(float16), [KEY_MASK], {"kind": "key_mask"}),
    ],
)
def test_attention_is_two_calls_of_cudnn(gpu, arrays, mask, settings):
    function = partial(attention_and_gradients, **settings)
    calls = calls_of(gpu(), function, *arrays, *mask)
    assert [("cuDNN" in call, "_grad" in call) for call in calls] == [(True, False), (True, True)]
    found = compiled(function, *arrays, *mask, executor=gpu())
    exact = [each.astype(float64) for each in arrays]
    expected = compiled(function, *exact, *mask, executor=ReferenceExecutor())
    rounded = [each.astype(arrays[0].dtype) for each in expected]
    # The gradients are made from the rounded result, and on tensor cores from rounded weights.
    assert_same("attention", found, rounded, 4 * TOLERANCES[arrays[0].dtype])


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [(float32, {}), (float16, {"dropout": 0.5}), (float16, {"causal": True, "offset": 3})],
)
def test_what_cudnn_cannot_do_is_left_to_products(dtype, settings):
    launches = launches_of(partial(ops.attention, **settings), *operands(dtype)[:3])
    assert [each.ops for each in launches if each.kind == "call"] == [["contract"]] * 2


def test_a_gpu_without_fused_attention_uses_products(emulated):
    emulated.cudnn.has_attention = False
    arrays = operands(float16)[:3]
    assert all("cuBLASLt" in call for call in calls_of(present_gpu(), ops.attention, *arrays))


def two_layers(x, first, first_bias, second, second_bias):
    return ops.dense(ops.relu(ops.dense(x, first, first_bias)), second, second_bias)


def layer_arrays(dtype):
    shapes = (3, 7, 24), (40, 24), (40,), (16, 40), (16,)
    return [normal(*shape, dtype=dtype) for shape in shapes]


def test_two_dense_layers_are_two_launches():
    sources = [each.source for each in launches_of(two_layers, *layer_arrays(bfloat16))]
    assert [source.partition("bfloat16")[2] for source in sources] == [" bias relu\n", " bias\n"]


def test_epilogues_and_what_only_looks_like_one(gpu):
    x, weight, square = normal(12, 24), normal(12, 24)[::-1].copy(), normal(12, 12)
    cases = [
        ("layers", two_layers, layer_arrays(float32)),
        ("by rows", lambda x, w, b: ops.dense(x, w) + b[:, None], [x, weight, normal(12)]),
        ("a slice", lambda x, w, b: ops.dense(x, w) + b[3:], [x, weight, normal(15)]),
        ("turned", lambda x, w, b: ops.dense(x, w).T + b, [x, weight, normal(12)]),
        ("a matrix", lambda x, w, b: ops.dense(x, w) + b, [x, weight, square]),
        ("twice", lambda x, w, b: [y := ops.dense(x, w), y + b], [x, weight, normal(12)]),
        ("both", lambda *x: [y := ops.dense(*x), ops.relu(y)], [x, weight, normal(12)]),
    ]
    assert_all_match(gpu(), cases)


def test_nan_passes_through_an_epilogue(gpu):
    arrays = layer_arrays(float32)
    arrays[0][0, 0, 0] = np.nan
    (found,) = compiled(two_layers, *arrays, executor=gpu())
    assert np.isnan(found).sum() == 16


def test_a_relu_that_drops_nan_is_not_used(emulated):
    emulated.cublaslt.relu = np.fmax
    calls = calls_of(present_gpu(), two_layers, *layer_arrays(float32))
    assert [call.partition("float32")[2] for call in calls] == ["\n", " bias\n"]


def vocabulary_step(x, table, labels):
    return ops.value_and_grad(lambda *x: ops.dense_cross_entropy(*x, labels), (0, 1))(x, table)


def flat_vocabulary_step(*arrays):
    loss, gradients = vocabulary_step(*arrays)
    return loss, *gradients


def test_an_odd_vocabulary_is_padded(gpu):
    arrays = normal(64, 72) / 8, normal(131, 72), np.arange(64, dtype=int32) * 2
    calls = calls_of(gpu(), flat_vocabulary_step, *arrays)
    assert ["=136 " in call for call in calls] == [True] * 3
    assert_all_match(gpu(threads=FEW_THREADS), [("odd", flat_vocabulary_step, arrays)], 1e-5)


@pytest.mark.usefixtures("wheels")
def test_the_logits_of_gpt2_move_in_vectors():
    arrays = np.empty((128, 768), bfloat16), np.empty((50257, 768), bfloat16), np.empty(128, int32)
    launches = launches_of(flat_vocabulary_step, *arrays)
    assert not any("* 50257" in each.source for each in launches)
    readers = [each for each in launches if each.shape == (128, 50257) and "cast" in each.ops]
    assert readers
    for launch in readers:
        ptx = nvrtc.compiled(launch.source, "compute_90").decode()
        assert re.search(r"ld\.global(\.nc)?\.(v4\..32|v2\..64)", ptx)


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_rows_that_end_within_a_vector(gpu, dtype):
    def everything(x):
        odd = x[:, :131]
        return (
            odd.max(1),
            odd.sum(0),
            ops.softmax(odd),
            p.pad.along(odd * 2, 1, 0, 5),
            x[0, :77] * 3,
        )

    arrays = [np.concatenate([normal(9, 131), np.full((9, 5), np.nan)], 1).astype(dtype)]
    assert_all_match(gpu(threads=1), [("tails", everything, arrays)])


def test_a_library_reads_aligned_rows_where_they_lie(gpu):
    def both(x, weight):
        return ops.dense(x[8:16], weight), ops.dense(x[1:9], weight)

    arrays = normal(20, 24), normal(16, 24)
    assert [each.ops for each in launches_of(both, *arrays)].count(["copy"]) == 1
    assert_all_match(gpu(), [("slices", both, arrays)])


def test_more_matrices_than_a_grid_has_layers(gpu):
    arrays = normal(65_700, 1, 5), normal(65_700, 5, 3)
    assert_all_match(gpu(), [("batches", p.matmul, arrays)])
