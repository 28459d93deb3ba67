import numpy as np
import pytest

from mstrain.compiler.sharding.annotations import reshard
from mstrain.compiler.sharding.placement import Cut, Sharding, mesh_axes
from mstrain.core import primitives as p
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import bfloat16, float16, int8
from mstrain.core.scope import scope
from tests.compiler.sharding.simulation import assert_sharded_equals_whole, kinds
from tests.primitive_cases import CASES, IDS, real


def placed(x, *mesh):
    """The tensor with each axis cut by the given mesh axes, evenly or not."""
    if not scope.strategy_devices:
        return x
    return reshard(x, layout=Sharding(tuple(map(Cut.of, mesh, x.shape))))


def cut_along(x, axis, devices):
    return placed(x, *(mesh_axes(devices) if each == axis else () for each in range(x.ndim)))


def random_mesh(rng, rank, devices):
    mesh = [[] for _ in range(rank + 1)]  # the last are the axes that replicate
    for place in rng.permutation(len(mesh_axes(devices))):
        mesh[rng.integers(rank + 1)].append(mesh_axes(devices)[place])
    return mesh[:-1]


@pytest.mark.parametrize(("primitive", "arrays", "params"), CASES, ids=IDS)
def test_sharded_equals_whole(primitive, arrays, params):
    """Every axis of every input and of the result is cut once; thirds are uneven or empty."""
    with np.errstate(all="ignore"):
        shapes = [x.shape for x in (*arrays, primitive.reference(*arrays, **params))]
    cuts = [(place, axis) for place, shape in enumerate(shapes) for axis in range(len(shape))]
    for devices in 2, 3:

        def function(*inputs, devices=devices):
            results = []
            for place, axis in cuts:
                # Marks of their own keep the calls from being merged into one.
                given = [
                    cut_along(x, axis if n == place else None, devices)
                    for n, x in enumerate(inputs)
                ]
                result = primitive.apply(tuple(given), params)
                results.append(cut_along(result, axis, devices) if place == len(inputs) else result)
            return results

        assert_sharded_equals_whole(function, *arrays, device_num=devices)


@pytest.mark.parametrize(("primitive", "arrays", "params"), CASES, ids=IDS)
def test_work_along_a_label_of_the_result_needs_only_the_final_gather(primitive, arrays, params):
    with np.errstate(all="ignore"):
        shape = np.shape(primitive.reference(*arrays, **params))
    labels = primitive.labels(shape, *(x.shape for x in arrays), **params)
    units = labels.units(shape, *(x.shape for x in arrays))
    for label in {x for x in labels.result if any(x in list(term) for term in labels.inputs)}:
        if label is None or units[label] == 1:
            continue
        devices = units[label]

        def function(*inputs, label=label, devices=devices):
            axes = [list(t).index(label) if label in list(t) else None for t in labels.inputs]
            given = (cut_along(x, axis, devices) for x, axis in zip(inputs, axes, strict=True))
            return primitive.apply(tuple(given), params)

        if devices < 10:
            shares = assert_sharded_equals_whole(function, *arrays, device_num=devices)
            assert kinds(shares[0]) == ["AllGather"]


def test_the_primitives_of_networks_all_have_labels():
    unlabelled = {x for x in Primitive.by_name.values() if type(x).labels is Primitive.labels}
    assert unlabelled & {getattr(p, name) for name in p.__all__} <= {p.iota}


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_becomes_any_other(seed):
    rng = np.random.default_rng(seed)
    devices = int(rng.choice([4, 6, 8, 12]))
    left, right = (random_mesh(rng, 3, devices) for _ in range(2))
    summed = random_mesh(rng, 2, devices)

    def function(x):
        moved = placed(placed(x, *left) * 2, *right)
        return moved + 1, placed(moved.sum(1), *summed) + 1, moved.max((0, 2))

    assert_sharded_equals_whole(function, real(*rng.integers(1, 9, 3)), device_num=devices)


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_parts_of_a_half_sum_neither_round_nor_overflow(dtype):
    x = np.array([60000, 60000, 1, -60000, -60000, 2], dtype)

    def function(x):
        x = cut_along(x, 0, 2)
        return x.sum(), x @ p.full_like(x, 1)

    assert_sharded_equals_whole(function, x, device_num=2)


def test_small_integers_wrap_and_nan_wins_across_ranks():
    def function(numbers, x):
        total = p.reduce_sum(cut_along(numbers, 0, 4), axes=(0,))
        return total, cut_along(x, 0, 4).max(0), cut_along(x, 0, 4).argmin(0)

    x = np.array([[1, -np.inf], [np.nan, -np.inf], [3, -np.inf]])
    assert_sharded_equals_whole(function, np.full(7, 100, int8), x, device_num=4)


def test_a_cut_table_is_not_gathered_and_still_shows_a_bad_index():
    def function(table, indices):
        return p.gather(cut_along(table, 0, 3), indices, axis=0)

    indices = np.array([0, 5, -1, -6, 6, -7, 3])
    shares = assert_sharded_equals_whole(function, real(6, 2), indices, device_num=3)
    assert kinds(shares[0]) == ["AllReduce"]
