"""Seeded random programs, each with its result in float64 NumPy and an error bound per element.

The formulas here are NumPy's and owe nothing to mstrain's own reference. A case depends only on
its family and its seed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import mstrain as ms
from mstrain import Parameter, Tensor, nn, ops

ULP = 2.0**-23
TINY = 2.0**-124
"""Below about this, kernels may flush a value to zero."""
WIDTHS = [1, 3, 4, 7, 17, 33, 65, 90, 100, 127, 130, 199, 257]
OFFSETS = [(0, 1), (48.85, 1e-3), (2020, 0.5), (-1e4, 0.1), (1.7e9, 1e3), (1.7e9, 2.5e4)]


class Case(NamedTuple):
    function: Callable
    arrays: tuple
    expected: list
    """For each result, its exact values and how far each may be from them."""


def assert_within_bounds(case, results):
    for number, (found, (exact, bound)) in enumerate(zip(results, case.expected, strict=True)):
        found = np.asarray(found)
        assert found.shape == exact.shape
        if exact.dtype.kind != "f":
            np.testing.assert_array_equal(found, exact, f"result {number}", strict=True)
            continue
        excess = np.abs(found - exact) / (bound + TINY)
        worst = np.unravel_index(np.argmax(excess), excess.shape)
        assert excess[worst] <= 1, (
            f"result {number} of {[each.shape for each in case.arrays]} is {found[worst]} and not"
            f" {exact[worst]} at {worst}: {excess[worst]:.3g} times the bound"
        )


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def shape_and_axis(rng):
    shape = (pick(rng, [1, 1, 3]), pick(rng, [9, 16, 100, 512]), pick(rng, WIDTHS))
    return shape, pick(rng, [1, 1, 1, 2, (0, 1), (0, 2), None])


def booleans(rng):
    shape, axis = shape_and_axis(rng)
    x = rng.normal(size=shape).astype(np.float32)
    terms = x.size / x.sum(axis).size
    limit = np.float32(np.quantile(x, 1 - 0.7 / terms))  # so that both answers occur

    def function(x):
        return (x > limit).any(axis), (x <= limit).all(axis), (x > limit).sum(axis)

    return Case(function, (x,), [(np.asarray(each), 0) for each in function(x)])


def integers(rng):
    (shape, axis), dtype = shape_and_axis(rng), pick(rng, [np.int8, np.uint8, np.int32, np.int64])
    limits = np.iinfo(dtype)
    a = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    b = rng.integers(-9, 70, shape[-1]).astype(dtype)
    a.flat[::5] = limits.min

    def function(a, b):
        return a // b, a % b, a >> b, a * b - a, (a ^ b).max(axis), a.min(axis), a.argmax(1)

    with np.errstate(all="ignore"):
        return Case(function, (a, b), [(np.asarray(each), 0) for each in function(a, b)])


def offset_data(rng):
    """Rows of few or many columns, to be reduced along either axis."""
    mean, std = pick(rng, OFFSETS)
    shape = pick(rng, [(100_000, 4), (4096, 3), (3000, 33), (700, 130), (50, 257)])
    return (rng.normal(size=shape) * std + mean).astype(np.float32)


def statistics(rng):
    x, axis = offset_data(rng), pick(rng, [0, 0, 1, None])
    x = np.ascontiguousarray(x.T) if axis == 1 else x
    wide = x.astype(np.float64)

    def function(x):
        norm = ops.vector_norm(x, 2, axis)
        return x.sum(axis), x.mean(axis), x.var(axis), x.std(axis, 1), norm

    relative = wide.var(axis), wide.std(axis, ddof=1), np.sqrt((wide * wide).sum(axis))
    expected = [
        (total(wide, axis), 3 * ULP * total(abs(wide), axis)) for total in (np.sum, np.mean)
    ]
    return Case(function, (x,), expected + [(each, 8 * ULP * each) for each in relative])


def norms(rng):
    x = offset_data(rng)
    rows, columns = x.shape
    wide = x.astype(np.float64)
    mean, variance = x.mean(0), wide.var(0).astype(np.float32)
    running = [Parameter(Tensor(np.ones(columns, np.float32))) for _ in range(2)]

    def function(x):
        return (
            ops.batch_norm(x, *running, None, None, training=True),
            ops.layer_norm(x.T, rows).T,
            ops.group_norm(x.T.reshape(1, columns, rows), columns)[0].T,
            ops.batch_norm(x, Tensor(mean), Tensor(variance), None, None),
        )

    standardized = [(wide - wide.mean(0)) / np.sqrt(wide.var(0) + 1e-5)] * 3
    standardized.append((wide - mean) / np.sqrt(variance.astype(np.float64) + 1e-5))
    return Case(function, (x,), [(each, 8 * ULP * (abs(each) + 1)) for each in standardized])


def embedding_gradient(rng):
    rows, terms = pick(rng, [(2, 2000), (3, 100_000), (1000, 50_000)])
    table = np.zeros((rows, pick(rng, [1, 5, 17])), np.float32)
    ids = (rng.zipf(2.5, terms) % rows).astype(np.int32)
    weights = (0.1 + rng.normal(size=(terms, table.shape[1])) * 1e-4).astype(np.float32)
    exact = np.zeros(table.shape)
    np.add.at(exact, ids, weights)

    def function(table, ids, weights):
        return (ms.grad(lambda table: (ops.embedding(ids, table) * weights).sum())(table),)

    return Case(function, (table, ids, weights), [(exact, ULP * exact)])


def erfc(x):
    return np.vectorize(math.erfc)(x)


FUNCTIONS = {
    # name: (ours, the formula, the range of inputs, the units in the last place allowed)
    "exp": (ops.exp, np.exp, (-80, 80), 3),
    "log": (ops.log, np.log, (0, 1e30), 3),
    "log1p": (ops.log1p, np.log1p, (-0.999, 1e30), 3),
    "sqrt": (ops.sqrt, np.sqrt, (0, 1e30), 1),
    "rsqrt": (ops.rsqrt, lambda x: x**-0.5, (0, 1e30), 2),
    "power": (lambda x: x**0.75, lambda x: x**0.75, (0, 1e30), 3),
    "sin": (ops.sin, np.sin, (-1e4, 1e4), 3),
    "cos": (ops.cos, np.cos, (-1e4, 1e4), 3),
    "tanh": (ops.tanh, np.tanh, (-30, 30), 4),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)), (-80, 80), 4),
    "silu": (ops.silu, lambda x: x / (1 + np.exp(-x)), (-80, 80), 4),
    "softplus": (ops.softplus, lambda x: np.logaddexp(0, x), (-80, 80), 4),
    "elu": (ops.elu, lambda x: np.where(x > 0, x, np.expm1(x)), (-80, 80), 4),
    "erf": (ops.erf, np.vectorize(math.erf), (-9, 9), 4),
    "erfc": (ops.erfc, erfc, (-9, 2), 8),
    "gelu": (ops.gelu, lambda x: x * erfc(-x / math.sqrt(2)) / 2, (-2, 9), 8),
    # In these tails, one unit in the last place of x moves the result by 2 x^2 or x^2 units.
    "erfc's tail": (ops.erfc, erfc, (2, 9), 64),
    "gelu's tail": (ops.gelu, lambda x: x * erfc(-x / math.sqrt(2)) / 2, (-12, -2), 144),
}


def elementary_functions(rng, size=3001):
    """Half the inputs have any magnitude from 1e-30 up, and half are of ordinary size."""
    arrays, expected = [], []
    for _, formula, (low, high), units in FUNCTIONS.values():
        sizes = np.concatenate([10 ** rng.uniform(-30, 30, 8 * size), rng.uniform(0, 12, size)])
        x = rng.permutation(sizes * rng.choice([-1, 1], len(sizes))).astype(np.float32)
        arrays.append(np.resize(x[(x > low) & (x < high)], size))
        exact = formula(arrays[-1].astype(np.float64))
        expected.append((exact, units * ULP * abs(exact)))

    def function(*inputs):
        return tuple(ours(x) for (ours, *_), x in zip(FUNCTIONS.values(), inputs, strict=True))

    return Case(function, tuple(arrays), expected)


def raw_convolution(rng):
    """Each output is as accurate as its own window allows, whatever lies next to it."""
    channels, side = pick(rng, [48, 64]), pick(rng, [27, 30])  # Winograd would be cheaper here
    x = rng.normal(size=(4, channels, side, side)).astype(np.float32)
    x[:, :, 9, 9] = pick(rng, [-9999, -1e7, 1e30])
    weight = (rng.normal(size=(channels, channels, 3, 3)) / 24).astype(np.float32)

    def convolved(x, weight):
        windows = sliding_window_view(x.astype(np.float64), (3, 3), (2, 3))
        return np.einsum("nchwrs,ocrs->nohw", windows, weight, optimize=True)

    def function(x, weight):
        return (ops.conv2d((x - 1) / 2, weight),)

    prepared = (x - 1) / 2
    bound = 16 * ULP * convolved(abs(prepared), abs(weight))
    return Case(function, (x, weight), [(convolved(prepared, weight), bound)])


FAMILIES = {
    booleans: 12,
    integers: 4,
    statistics: 8,
    norms: 5,
    embedding_gradient: 3,
    elementary_functions: 1,
    raw_convolution: 2,
}
"""How many cases of each family a setting runs."""


def cases_of(family, setting):
    """Each numbered setting, such as a vector width, gets cases of its own."""
    return (family(np.random.default_rng([setting, n])) for n in range(FAMILIES[family]))


def run_as_cell(case):
    """Run the case in the present mode, on the present device."""
    cell = type("Program", (nn.Cell,), {"construct": lambda _, *xs: case.function(*xs)})()
    return [each.asnumpy() for each in cell(*map(Tensor, case.arrays))]
