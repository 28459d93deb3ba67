"""Each way of sharing work among threads, on shapes that fill no block evenly."""

import numpy as np
import pytest

from mstrain import Parameter, ops
from mstrain.backends.gpu import GpuPlanner, GpuTarget
from mstrain.backends.gpu.codegen.emit import launch_of
from mstrain.compiler.kernel import Access, Body, Buffer, Kernel
from mstrain.core import primitives as p
from mstrain.core.dtypes import bfloat16, float16, float32, float64, int32, uint8
from mstrain.core.executor import ReferenceExecutor
from tests.backends.gpu.checks import FEW_THREADS, assert_all_match, assert_same
from tests.compiler.test_random_graphs import training_step
from tests.compiling import compiled, graph_of, normal

REDUCTIONS = [
    ((40_000,), (0,)),
    ((3, 9001), (1,)),
    ((70, 96), (1,)),
    ((301, 10), (1,)),
    ((4000, 24), (0,)),
    ((1500, 3), (0,)),
    ((37, 520), (0,)),
    ((30, 7, 400), (0, 2)),
    ((5, 300, 16), (1,)),
]


def launches_of(function, *arrays, **settings):
    planner = GpuPlanner(GpuTarget(**settings), ReferenceExecutor())
    return planner.explain(graph_of(function, arrays), source=True).kernels


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_reductions_along_any_axes(gpu, dtype):
    def case(shape, axes):
        def reduce(x):
            return (x * x).sum(axes), x.max(axes), (x > 3).any(axes)

        return (shape, axes), reduce, [normal(*shape, dtype=dtype)]

    assert_all_match(gpu(threads=8 * FEW_THREADS), (case(*each) for each in REDUCTIONS))


def test_a_long_sum_is_split_among_blocks_and_a_short_one_is_not():
    assert len(launches_of(lambda x: x.sum(0), normal(50_000, 64))) == 2
    assert len(launches_of(lambda x: x.sum(0), normal(500, 64))) == 1


def test_several_passes_in_one_kernel(gpu):
    def case(shape, axis, dtype):
        return (
            shape,
            lambda x: (ops.softmax(x, axis), x.argmax(axis)),
            [normal(*shape, dtype=dtype)],
        )

    cases = [((9, 1000), 1, float32), ((2, 4096), 1, bfloat16), ((200, 44), 0, float32)]
    assert_all_match(gpu(threads=FEW_THREADS), (case(*each) for each in cases))


def test_a_team_reads_a_variable_before_its_first_thread_overwrites_it(gpu):
    def step(executor):
        level = Parameter(normal(6, 1))

        def shift(x):
            result = (x - x.max(1, True)) * level
            level.set_data(level + x.max(1, True))
            return result

        return [*compiled(shift, normal(6, 512), executor=executor), level.asnumpy()]

    assert_same("in place", step(gpu()), step(ReferenceExecutor()))


def test_an_update_shares_no_launch_with_a_reader_of_the_old_value(gpu):
    weight = Parameter(normal(30, 30))

    def read_and_update(x):
        result = weight[::-1, ::-1].T + x
        weight.set_data(weight * 2)
        return result

    (found,) = compiled(read_and_update, normal(30), executor=gpu())
    np.testing.assert_array_equal(found, normal(30, 30)[::-1, ::-1].T + normal(30))
    np.testing.assert_array_equal(weight, normal(30, 30) * 2)


def test_gather_and_scatter_with_repeated_and_invalid_indices(gpu):
    rng = np.random.default_rng(0)

    def case(table, axis, *shape):
        def there_and_back(x, indices):
            rows = p.gather(x, indices, axis=axis)
            return rows, p.scatter_add(rows, indices, axis=axis, size=table[axis])

        size = table[axis]
        indices = rng.integers(-size - 2, size + 2, shape).astype(int32)
        return table, there_and_back, [normal(*table), indices]

    cases = [((50, 40), 0, 7, 33), ((300,), 0, 500), ((3, 20, 5), 1, 70), ((1, 8), 0, 9), ((4,), 0)]
    assert_all_match(gpu(threads=8 * FEW_THREADS), (case(*each) for each in cases))


PRODUCTS = {
    "mk,kn->mn": (5, 7, 6),
    "km,nk->nm": (5, 7, 1),
    "mk,nk->mn": (1, 9, 4),
    "k,k->": (8,),
    "bk,bk->b": (3, 8),
    "bqhf,bkhf->bhqk": (2, 5, 3, 8, 4),
    "bhqk,bkhf->bqhf": (2, 3, 4, 5, 8),
    "abk,nk->abn": (2, 3, 7, 5),
    "abm,ban->mn": (2, 3, 7, 5),
    "kbm,nbk->mnb": (6, 2, 3, 5),
    "mk,kn->nm": (8, 3, 16),
    "m,n->mn": (5, 8),
}


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_products_in_any_orientation(gpu, dtype):
    def case(equation, sizes):
        left, right, _ = p.Equation.parse(equation)
        size = dict(zip(dict.fromkeys(left + right), sizes, strict=True))
        arrays = [normal(*(size[n] for n in own), dtype=dtype) for own in (left, right)]
        return equation, lambda a, b: p.contract(a, b, equation=equation), arrays

    assert_all_match(gpu(threads=1), (case(*each) for each in PRODUCTS.items()))


def test_a_transposed_factor_is_not_copied():
    (launch,) = launches_of(lambda a, b: a.T @ b.T, normal(32, 16), normal(8, 32))
    assert launch.source == "// cuBLASLt: 1 x TT m=8 n=16 k=32 float32\n"


def test_random_graphs_with_their_gradients(gpu):
    def run(executor, seed):
        rng = np.random.default_rng(seed)
        shape = rng.choice([1, 2, 3, 4, 7, 8, 16, 20], rng.integers(1, 5))
        x, start = rng.normal(size=shape), rng.normal(size=shape[rng.integers(len(shape)) :])
        variable = Parameter(start)
        return variable, compiled(lambda x: training_step(seed, variable, x), x, executor=executor)

    queued = [run(gpu(threads=(64, FEW_THREADS)[seed % 2]), seed) for seed in range(16)]
    for seed, (variable, found) in enumerate(queued):
        truth, expected = run(ReferenceExecutor(), seed)
        assert_same(seed, [*found, variable], [*expected, truth.asnumpy()], tolerance=1e-10)


@pytest.mark.parametrize(("dtype", "lanes"), [(float16, 8), (float32, 4), (float64, 2)], ids=str)
def test_large_tensors_move_sixteen_bytes_at_a_time(dtype, lanes):
    x, bias = np.empty((4096, 256), dtype), np.empty(256, dtype)
    (launch,) = launches_of(lambda x, bias: p.relu(x + bias), x, bias)
    assert launch.source.count(f", {lanes}>*)&") == 3


def test_positions_take_64_bits_only_past_a_billion_elements():
    def source(size):
        body = Body()
        value = body.add("load", uint8, attribute=Access(Buffer(size, uint8), 0, (1,)))
        body.add("store", uint8, value, attribute=Access(Buffer(size, uint8), 0, (1,)))
        return launch_of([Kernel((size,), (False,), tuple(body.instructions))], 1).source.text

    assert "long long" not in source(2**29)
    assert "const long long i0" in source(2**32)
