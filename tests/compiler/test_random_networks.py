"""Random networks, large enough to be cut into blocks, slices and parts, against the reference."""

import os
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from mstrain import Tensor, nn, ops, set_seed, value_and_grad
from mstrain.backends.cpu.executor import CpuExecutor
from mstrain.backends.cpu.machine import host
from mstrain.core.dtypes import float32, float64
from mstrain.core.executor import ReferenceExecutor
from tests.compiling import graph_of, normal

NETWORKS = range(*map(int, os.environ.get("RANDOM_NETWORKS", "16").split()))
LARGEST = 1_200_000
TOLERANCES = {float32: 2e-4, float64: 1e-6}
"""Of the norm. Weights and their gradients are float32 either way."""


def awkward(dice, most):
    return dice.choice([dice.randint(1, most), min(most, 2 ** dice.randint(2, 9))])


def convolution(x, dice):
    size, stride = dice.choice([1, 1, 3, 3, 4, 5, 7]), dice.choice([1, 1, 2, 3])
    groups = dice.choice([1, dice.choice([n for n in range(1, 81) if x.shape[1] % n == 0])])
    channels = groups * dice.choice(
        [dice.randint(1, 4), *[awkward(dice, max(2, 80 // groups))] * 2]
    )
    if dice.random() < 0.2 and x.size * stride**2 < LARGEST:
        return nn.Conv2dTranspose(x.shape[1], channels, size, stride, group=groups)
    dilation = dice.choice([1, 1, 1, 2])
    return nn.Conv2d(x.shape[1], channels, size, stride, dilation=dilation, group=groups)


def pool(x, dice):
    # In float32, rounding could decide a near tie either way.
    kind = nn.MaxPool2d if x.dtype == float64 else nn.AvgPool2d
    return dice.choice([kind, nn.AvgPool2d])(dice.randint(2, 7), dice.randint(1, 3), "same")


def gate(x, dice):
    axes = dice.sample(range(x.ndim), dice.randint(1, x.ndim - 1))
    return lambda x: x * ops.sigmoid(x.mean(axes, True) + x.max(axes, True) * (x.dtype == float64))


def dense(x, dice):
    return nn.Dense(x.shape[-1], awkward(dice, min(2500, max(40, LARGEST * x.shape[-1] // x.size))))


def attention(x, dice):
    heads = dice.choice([n for n in (1, 2, 3, 4) if x.shape[-1] % n == 0])
    return nn.MultiheadAttention(x.shape[-1], heads, batch_first=True, causal=dice.random() < 0.5)


def pointwise(x, dice):
    return dice.choice([nn.Tanh, nn.GELU, nn.SiLU, lambda: nn.Softmax(dice.randrange(x.ndim))])()


def layer_norm(x, dice):
    return nn.LayerNorm(x.shape[-1:], epsilon=0.1)


def batch_norm(x, dice):
    return (nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d)(x.shape[1], eps=0.1).set_train()


def group_norm(x, dice):
    return nn.GroupNorm(dice.choice([1, x.shape[1]]), x.shape[1], eps=0.1)


KINDS = {
    (800, 600): [dense, dense, batch_norm, layer_norm, gate, pointwise],
    (3, 700, 96): [dense, dense, attention, layer_norm, gate, pointwise],
    (16, 20, 60, 60): [*[convolution] * 3, pool, batch_norm, group_norm, gate, pointwise],
}


def objective(seed, kinds, x):
    """The output, and the gradients for the input and all weights, of layers chosen on the way."""
    dice = random.Random(seed)
    set_seed(seed)
    layers, shaped = [], x
    for _ in range(dice.randint(2, 6)):
        layer = dice.choice(kinds)(shaped, dice)
        if (result := layer(shaped)).size <= LARGEST:
            adds_input = result.shape == shaped.shape and dice.random() < 0.3
            layers.append((layer, adds_input))
            shaped = result

    def loss(x):
        for layer, adds_input in layers:
            x = layer(x) + x if adds_input else layer(x)
        target = normal(*x.shape, dtype=x.dtype)
        return ((x - target) ** 2 if seed % 2 else x * target).sum(), x

    cells = [layer for layer, _ in layers if isinstance(layer, nn.Cell)]
    weights = [each for cell in cells for each in cell.trainable_params()]
    (_, output), (slope, slopes) = value_and_grad(loss, 0, weights, has_aux=True)(x)
    return output, slope, ops.concat([slope.flatten()[:1], *(each.flatten() for each in slopes)])


def assert_like_reference(function, x, executor):
    graph = graph_of(function, [x])
    results = (each.compile(graph)([x]) for each in (executor, ReferenceExecutor()))
    for found, expected in zip(*results, strict=True):
        scale = np.linalg.norm(expected) + 1e-2 * np.sqrt(expected.size)
        assert np.linalg.norm(found - expected) <= TOLERANCES[x.dtype] * scale


@pytest.mark.parametrize("seed", NETWORKS)
def test_compiled_network_matches_the_reference(seed):
    dice = random.Random(-seed)
    largest, kinds = dice.choice([*KINDS.items(), *list(KINDS.items())[-1:]])
    shape = [
        dice.choice([most, awkward(dice, most), dice.randint(most // 2, most)]) for most in largest
    ]
    x = normal(*shape, dtype=dice.choice([float32, float32, float64]))
    machine = replace(host(), l2_bytes=dice.choice([256, 512, 1024, 2048]) << 10)
    executor = CpuExecutor(machine, dice.choice([1, 2, 2, 3, 8]))
    assert_like_reference(partial(objective, seed, kinds), x, executor)


@pytest.mark.parametrize("shape", [(16, 3, 32, 32), (11, 3, 45, 51)])
def test_a_mean_that_follows_a_chained_product_covers_all_its_blocks(shape):
    def excited(x):
        x = ops.conv2d(x, Tensor(normal(64, 3, 1, 1)))
        return x * x.mean((2, 3), True)

    assert_like_reference(excited, normal(*shape), CpuExecutor(threads=2))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.T @ x, (500_009, 4)),
        (lambda x: x / x.mean(1, True), (4, 262_147, 3)),
    ],
    ids=["product", "chained mean"],
)
def test_long_sums_of_like_terms_do_not_drift(function, shape, threads):
    executor = CpuExecutor(replace(host(), l2_bytes=1 << 20), threads)
    assert_like_reference(function, np.full(shape, 0.1, float32), executor)
