"""The rewrites that save work or memory: each gives the reference's numbers, and does save."""

from math import prod

import numpy as np
import pytest

from mstrain import Parameter, Tensor, nn, ops
from mstrain.backends.cpu.executor import CpuExecutor
from mstrain.backends.cpu.machine import host
from mstrain.backends.cpu.target import CpuTarget
from mstrain.compiler import make_plan
from mstrain.compiler.graph import chunking, rematerialization
from mstrain.compiler.graph.compounds import expanded
from mstrain.compiler.graph.simplify import simplify
from mstrain.core.dtypes import bfloat16, float16, float32, int32
from tests.compiling import (
    assert_close,
    assert_matches_reference,
    compiled,
    graph_of,
    kernels_of,
    normal,
)


def plan_of(function, *arrays):
    return make_plan(graph_of(function, arrays), CpuTarget(host(), 2))


def largest_temporary(plan, dtype=float32):
    buffers = {each for kernel in plan.kernels for each in kernel.arguments} - set(plan.external)
    return max((each.size for each in buffers if each.dtype == dtype), default=0)


def with_gradients(function, positions):
    def both(*inputs):
        value, gradients = ops.value_and_grad(function, positions)(*inputs)
        return value, *gradients

    return both


def head_arrays(rows, classes=259, features=13):
    labels = np.random.default_rng(0).integers(classes, size=rows).astype(int32)
    labels.flat[5:31] = labels.flat[40:43] = labels.flat[-9:] = -100
    return normal(*rows, features), normal(classes, features) / 4, labels, normal(classes)


def flattened(hidden, weight, labels, bias):
    logits = ops.dense(hidden, weight, bias).reshape(-1, len(weight))
    return nn.CrossEntropyLoss(label_smoothing=0.1)(logits, labels.reshape(-1))


@pytest.fixture
def small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(chunking, "CHUNK_ELEMENTS", 1024)
    monkeypatch.setattr(chunking, "FEWEST_ROWS", 32)
    monkeypatch.setenv("MSTRAIN_CACHE_DIR", str(tmp_path))  # plans are cached by their graph


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("loss", "rows"), [(ops.dense_cross_entropy, (1, 101)), (flattened, (3, 35))]
)
def test_logits_are_computed_in_chunks(loss, rows):
    function, arrays = with_gradients(loss, (0, 1, 3)), head_arrays(rows)
    assert_matches_reference(function, *arrays)
    assert largest_temporary(plan_of(function, *arrays)) < prod(rows) * 259 / 2


@pytest.mark.usefixtures("small_chunks")
def test_evaluation_is_in_chunks_too():
    arrays = head_arrays((2, 50))
    assert_matches_reference(ops.dense_log_likelihood, *arrays)
    assert largest_temporary(plan_of(ops.dense_log_likelihood, *arrays)) < 100 * 259 / 2


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "loss",
    [
        lambda *inputs: ops.dense_cross_entropy(*inputs).square(),
        lambda hidden, weight, *_: ops.dense(hidden, weight).max(1).sum(),
    ],
    ids=["a gradient that needs the whole loss", "a maximum over the rows"],
)
def test_what_mixes_the_rows_stays_whole(loss):
    assert_matches_reference(with_gradients(loss, (0, 1)), *head_arrays((2, 50)))


@pytest.mark.parametrize("rows", [(103,), (2, 48)])
def test_products_skip_the_rows_of_ignored_labels(rows):
    function, arrays = with_gradients(ops.dense_cross_entropy, (0, 1, 3)), head_arrays(rows)
    assert_matches_reference(function, *arrays)
    masks = [kernel.mask[0] for kernel in plan_of(function, *arrays).kernels if kernel.matmul]
    assert sorted(masks) == ["live_rows", "live_rows", "live_terms"]
    expected = compiled(function, *arrays)
    arrays[0].reshape(-1, 13)[12:24] = np.nan  # which any multiplication would spread
    for pair in zip(compiled(function, *arrays), expected, strict=True):
        np.testing.assert_array_equal(*pair)


def test_logits_that_are_also_returned_are_computed_once_and_whole():
    def function(hidden, weight, labels, bias):
        logits = ops.dense(hidden, weight, bias)
        return logits, ops.cross_entropy(logits, labels)

    arrays = head_arrays((60,))
    assert_matches_reference(function, *arrays)
    assert [kernel.kind for kernel in kernels_of(function, *arrays)].count("matmul") == 1


@pytest.mark.parametrize("kept", [0, slice(-2, None), slice(1, None, 5)])
def test_a_block_computes_only_the_tokens_that_are_read(kept):
    def loss(x, up, down):
        x = ops.cumsum(x, 1) / 3
        hidden = ops.gelu(ops.dense(ops.layer_norm(x, 8), up), "tanh")
        return ops.sin(ops.layer_norm(x + ops.dense(hidden, down), 8)[:, kept]).sum()

    function, arrays = (
        with_gradients(loss, (0, 1, 2)),
        (normal(3, 11, 8), normal(20, 8) / 3, normal(8, 20) / 4),
    )
    assert_matches_reference(function, *(x.astype(float) for x in arrays))
    products = [k.shape for k in kernels_of(function, *arrays) if k.kind == "matmul"]
    wide = [prod(shape) for shape in products if 20 in shape]
    assert len(wide) == 6
    assert max(wide) <= 3 * 2 * 8 * 20


def test_only_the_touched_rows_of_an_embedding_get_a_gradient():
    def update(table, ids, seed):
        return table - ops.grad(lambda table: (ops.gather(table, ids, 0) * seed).sum())(table)

    ids = np.array([[3, 199, 3, -1], [-197, 0, 500, -500]], int32)
    arrays = normal(200, 24), ids, normal(2, 4, 24)
    assert_matches_reference(update, *arrays)
    assert largest_temporary(plan_of(update, *arrays)) <= 9 * 24


@pytest.mark.parametrize("dtypes", [(float32, bfloat16), (bfloat16, bfloat16), (float16, float32)])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("mk,nk->mn", [(35, 70), (45, 70)]),
        ("mk,nk->mn", [(1, 70), (45, 70)]),
        ("km,kn->mn", [(70, 35), (70, 48)]),
        ("akm,akn->mn", [(3, 1, 12), (3, 1, 9)]),
        ("bqhf,bkhf->bhqk", [(2, 9, 3, 11), (2, 13, 3, 11)]),
    ],
)
def test_products_read_halves_where_they_lie(dtypes, equation, shapes):
    def product(left, right):
        return ops.einsum(equation, left.astype(float32), right.astype(float32))

    arrays = [normal(*shape).astype(dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    assert_matches_reference(product, *arrays)
    assert largest_temporary(plan_of(product, *arrays)) <= 70


def test_a_cache_is_not_copied():
    cache = Parameter(np.zeros((2, 500, 3, 8), bfloat16), requires_grad=False)

    def step(new, start):
        keys = ops.write_slice(cache, new, start, axis=1)
        return ops.attention(new, keys, keys, causal=True, offset=start)

    arrays = normal(2, 1, 3, 8), np.array(0, int32)
    plan = plan_of(step, *arrays)
    assert max(kernel.size for kernel in plan.kernels) < 100
    program = CpuExecutor().compile(graph_of(step, arrays))
    for start in range(3):
        (found,) = program([arrays[0] * (start + 1), np.array(start, int32)])
    keys = Tensor(np.concatenate([arrays[0] * n for n in (1, 2, 3)], 1), bfloat16)
    np.testing.assert_array_equal(cache.asnumpy()[:, :3], keys.asnumpy())
    expected = ops.attention(Tensor(arrays[0] * 3), keys, keys)
    np.testing.assert_allclose(found, expected.asnumpy(), rtol=1e-5)


@pytest.mark.parametrize("is_gated", [False, True], ids=["gelu", "gated"])
def test_activations_and_norms_are_computed_again(is_gated, monkeypatch):
    def loss(x, up, down):
        for _ in range(5):
            heads = x.reshape(8, 40, 1, 16)
            x = x + ops.attention(heads, heads, heads).reshape(x.shape)
            wide = ops.dense(ops.layer_norm(x, 16), up)
            gate, linear = ops.split(wide, 64, -1)
            x = x + ops.dense(ops.silu(gate) * linear if is_gated else ops.gelu(gate), down)
        return ops.sin(x).sum()

    arrays = [normal(*shape) / 8 for shape in ((8, 40, 16), (128, 16), (16, 64))]
    executor, whole = CpuExecutor(threads=1), graph_of(with_gradients(loss, (0, 1, 2)), arrays)
    with monkeypatch.context() as patch:
        patch.setattr(rematerialization, "SMALLEST_VALUE", 4096)
        patch.setattr(rematerialization, "SMALLEST_SAVING", 0)
        lean = rematerialization.rematerialized(
            simplify(expanded(whole, executor.target.expansion))
        )
    for pair in zip(*(executor.compile(graph)(arrays) for graph in (lean, whole)), strict=True):
        assert_close(*pair)
    assert executor.explain(lean).peak_bytes < 0.9 * executor.explain(whole).peak_bytes


def test_the_gradient_of_a_tied_embedding_is_never_stored():
    def update(table, ids):
        def loss(table):
            return ops.dense_cross_entropy(ops.embedding(ids, table).tanh(), table, ids)

        gradient = ops.grad(loss)(table)
        return table - gradient, gradient * gradient

    plan = plan_of(update, np.empty((9000, 128), float32), np.zeros(32, int32))
    assert largest_temporary(plan) < 9000 * 64


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [("km,kn->mn", [(530, 301), (530, 200)]), ("amk,nk->amn", [(1, 3, 260), (270, 260)])],
    ids=["a weight's gradient", "a few rows"],
)
def test_large_products_with_kernels_of_their_own(dtype, equation, shapes):
    arrays = [normal(*shape).astype(dtype) for shape in shapes]
    assert_matches_reference(lambda *factors: ops.einsum(equation, *factors), *arrays)
