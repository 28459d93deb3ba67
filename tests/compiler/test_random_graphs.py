"""Random programs of primitives, with their gradients and an update, against the reference."""

import os
import random
from math import gcd, prod

import numpy as np
import pytest

from mstrain.backends.cpu import target
from mstrain.backends.cpu.executor import CpuExecutor
from mstrain.backends.cpu.runtime import executable
from mstrain.backends.cpu.schedule import cost_model
from mstrain.backends.cpu.schedule.batch_tiling import Chainer, Split
from mstrain.backends.cpu.schedule.kernel_slicing import Slicing
from mstrain.backends.cpu.schedule.matmul_tiling import _candidates
from mstrain.core import Parameter
from mstrain.core import primitives as p
from mstrain.core.autodiff import Tape
from mstrain.core.executor import ReferenceExecutor
from tests.compiling import assert_close, graph_of

GRAPHS = int(os.environ.get("RANDOM_GRAPHS", 60))
LARGEST = 400_000


def some_axes(x, dice):
    return tuple(sorted(dice.sample(range(x.ndim), dice.randint(1, x.ndim))))


def fitted(other, shape):
    """Any tensor, made to have this shape."""
    if other.size == prod(shape):
        return other.reshape(shape)
    return other.flatten()[np.arange(prod(shape)).reshape(shape) % other.size]


def reshape(x, other, dice):
    sizes, rest = [], x.size
    for _ in range(dice.randint(0, 3)):
        sizes.append(dice.choice([n for n in range(1, 41) if rest % n == 0]))
        rest //= sizes[-1]
    return x.reshape(dice.sample([*sizes, rest], len(sizes) + 1))


def transpose(x, other, dice):
    return x.transpose(dice.sample(range(x.ndim), x.ndim))


def cut(x, other, dice):
    steps = [dice.choice([1, 1, 2, -1, -3]) for _ in x.shape]
    starts = [dice.choice([None, dice.randrange(size)]) for size in x.shape]
    return x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]


def pad(x, other, dice):
    margins = [dice.choice([(0, 0), (0, 0), (1, 1), (2, 0)]) for _ in x.shape]
    return p.pad.around(x, *margins, fill=dice.choice([0, 0.5]))


def pool(x, other, dice):
    axis = dice.randrange(x.ndim)
    window = dice.randint(1, min(x.shape[axis], 3))
    windows = p.unfold(x, axis=axis, window=window, stride=dice.randint(1, 3), dilation=1)
    return windows.mean(-1)


def combine(x, other, dice):
    shape = [dice.choice([size, size, size, 1]) for size in x.shape]
    if other.shape != x.shape:
        other = fitted(other, shape[dice.choice([0, 0, 1]) :])
    return dice.choice([p.add, p.sub, p.mul])(x, other)


def curve(x, other, dice):
    return dice.choice([p.tanh, p.sigmoid, p.neg, lambda x: x / (x * x + 1)])(x)


def normalise(x, other, dice):
    axes = some_axes(x, dice)
    exps = (x - x.max(axes, True)).exp()
    return dice.choice([exps / exps.sum(axes, True), x - x.mean(axes, True)])


def reduce(x, other, dice):
    return x.mean(some_axes(x, dice), keepdims=True)


def multiply(x, other, dice):
    weight = fitted(other, (x.shape[-1], dice.choice([1, 5, 24])))
    return x @ weight / x.shape[-1]


def convolve(x, other, dice):
    x = x.reshape(*[1] * (4 - x.ndim), *x.shape) if x.ndim <= 4 else x.flatten(start_dim=3)
    groups = dice.choice([1, 1, x.shape[1]])
    weight = fitted(other, (groups * dice.choice([1, 2, 9]), x.shape[1] // groups, 3, 3))
    geometry = p.Geometry((dice.choice([1, 1, 2]),) * 2, ((1, 1), (1, 1)), groups=groups)
    return p.conv(x, weight, geometry=geometry) / prod(weight.shape[1:])


def join(x, other, dice):
    return p.concat(x, fitted(other, x.shape), axis=dice.randrange(x.ndim))


STEPS = [reshape, transpose, cut, pad, pool, normalise, reduce, multiply, convolve, join]
STEPS += [combine, curve] * 3


def training_step(seed, variable, x):
    dice = random.Random(seed)
    values = [variable.value(), p.identity(x)]
    tape = Tape(values)
    with tape.recording():
        for _ in range(dice.randint(2, 12)):
            recent = dice.choice([values[-1], values[-1], dice.choice(values)])
            result = dice.choice(STEPS)(recent, dice.choice(values), dice)
            if result.size <= LARGEST and result.ndim:
                values.append(result)
        loss = sum((value * value).mean() for value in (values[-1], dice.choice(values)))
    slope, input_slope = tape.gradients([loss], [p.full_like(loss, 1)])
    before = variable.value()
    variable.set_data(dice.choice([before, fitted(before.T, before.shape)]) - slope)
    return loss + 1, values[-1] + 1, input_slope + 1, fitted(before, x.shape)


def chain_all_that_can_be(monkeypatch, dice):
    def any_split(_, cuts):
        slices = dice.choice(divisors(gcd(*(cut.extent for cut in cuts))))
        tasks = dice.choice(divisors(slices))
        return Split(tasks, slices // tasks)

    monkeypatch.setattr(Chainer, "_split", any_split)
    monkeypatch.setattr(Slicing, "repeated", 0)
    monkeypatch.setattr(cost_model, "WINOGRAD_OVERHEAD", -np.inf)


def cut_into_any_blocks(monkeypatch, dice):
    def some_of(extent):
        return dice.choice([extent, dice.randint(1, extent)])

    def nest_blocks(kernel, *_):
        is_free = kernel.passes == 1 and not kernel.accumulates
        axes = zip(kernel.extents, kernel.reduced, strict=True)
        return tuple(n if reduced and not is_free else some_of(n) for n, reduced in axes)

    monkeypatch.setattr(target, "nest_blocks", nest_blocks)
    monkeypatch.setattr(target, "best_blocks", lambda whole, _: dice.choice([*_candidates(whole)]))


def divisors(number):
    return [n for n in range(1, number + 1) if number % n == 0]


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_compiled_program_matches_the_reference(seed, monkeypatch):
    # The cache's key knows nothing of the patches, so such plans must neither come nor go there.
    monkeypatch.setattr(executable, "cached", lambda _, build: build())
    if seed & 1:
        chain_all_that_can_be(monkeypatch, random.Random(seed))
    if seed & 2:
        cut_into_any_blocks(monkeypatch, random.Random(seed))
    rng = np.random.default_rng(seed)
    sizes = [1, 2, 3, 4, 6, 7, 8, 16, 20, 33]
    shape = rng.choice(sizes, rng.integers(1, 5))
    shape[0] *= rng.choice([1, 1, 9]) if shape.prod() < LARGEST // 9 else 1
    x, start = rng.normal(size=shape), rng.normal(size=shape[rng.integers(len(shape)) :])
    results = []
    for executor in CpuExecutor(threads=1 + seed % 3), ReferenceExecutor():
        variable = Parameter(start)
        graph = graph_of(lambda x, variable=variable: training_step(seed, variable, x), [x])
        results.append([*executor.compile(graph)([x]), variable.asnumpy()])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, tolerance=1e-10)
