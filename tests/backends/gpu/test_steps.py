"""Whole training steps: the first launch by launch, the second captured, the third replayed."""

from itertools import islice

import numpy as np
import pytest

from mstrain import Tensor, context, models, nn, set_seed
from mstrain.core import executor
from mstrain.core.dtypes import FLOATS, float64
from mstrain.core.executor import ReferenceExecutor
from mstrain.runtime import graph_of
from mstrain.runtime.pytree import tensors_in
from mstrain.train.build.experiment import assembled
from tests.backends.gpu.checks import FEW_THREADS, assert_same
from tests.backends.gpu.configs import NAMES, packaged
from tests.compiling import normal

STEPS = 3


def train(step, batches, back_end):
    """Every result of every step, and by how much each variable changed."""
    variables = list(graph_of(step, *batches[0]).writes)
    before = [variable.asnumpy() for variable in variables]
    own = executor.active()
    executor.install(back_end)
    try:
        results = [result for batch in batches for result in tensors_in(step(*batch))]
    finally:
        executor.install(own)
    states = {
        variable.name: (old, variable.asnumpy())
        for variable, old in zip(variables, before, strict=True)
    }
    return [result.asnumpy() for result in results], states


def assert_trained_alike(found, expected, tolerance):
    """A wrong update would hide behind a weight's size, so the changes are compared."""
    assert_same("results", found[0], expected[0], tolerance)
    assert any("weight" in name and (old != new).any() for name, (old, new) in found[1].items())
    for name, (old, wanted) in expected[1].items():
        new, slack = found[1][name][1], 0
        if old.dtype in FLOATS:
            rounding = STEPS * np.abs(np.spacing(wanted)).max()
            slack = tolerance * np.abs(wanted.astype(float64) - old).max() + rounding
        np.testing.assert_allclose(new, wanted, 0, slack, err_msg=name)


def train_config(config, back_end):
    with assembled(config) as experiment:
        return train(experiment.step, list(islice(experiment.batches(1), STEPS)), back_end)


HALF_PRECISION = {"mixed_cells", "mixed_precision"}
SCALED = "optimizer.loss_scale={type: dynamic, init: 256, window: 2}"


@pytest.mark.parametrize(
    ("name", "overrides", "tolerance"),
    [
        *((name, [], 2**-7 if name in HALF_PRECISION else 1e-4) for name in NAMES),
        ("digits", ["amp=O2", SCALED, "train.clip_norm=0.5"], 2**-5),
        ("digits", ["amp={level: O3, dtype: bfloat16}"], 2**-3),
        ("digits", ["optimizer={type: AdamWeightDecay, learning_rate: 1e-3, eps: 1e-3}"], 1e-4),
        ("digits", ["mode=pynative"], 1e-4),
        ("high_order", ["mode=pynative", "amp=O2", SCALED], 2**-7),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else None,
)
def test_packaged_configs(gpu, name, overrides, tolerance):
    config = packaged(name, "data.batch_size=8", *overrides)
    found = train_config(config, gpu(threads=FEW_THREADS))
    assert_trained_alike(found, train_config(config, ReferenceExecutor()), tolerance)


def residual_network():
    return models.ResNet20(), normal(4, 3, 8, 8, dtype=float64), np.arange(4)


def transformer():
    tokens = np.random.default_rng(0).integers(11, size=(3, 6))
    network = models.GPT(11, context=6, embed_dim=16, depth=2, num_heads=2, dropout=0.1)
    return network, tokens, tokens[::-1, -1]


class LastToken(nn.CrossEntropyLoss):
    def construct(self, logits, labels):
        return super().construct(logits[:, -1] if logits.ndim == 3 else logits, labels)


@pytest.mark.parametrize("build", [residual_network, transformer])
@pytest.mark.usefixtures("graph_mode")
def test_models_in_double_precision(gpu, build):
    def run(back_end):
        set_seed(0)
        network, *batch = build()
        network.to_float(float64)
        optimizer = nn.Momentum(network.trainable_params(), 0.05, 0.9)
        step = nn.TrainOneStepCell(nn.WithLossCell(network, LastToken()), optimizer).set_train()
        return train(step, [tuple(map(Tensor, batch))] * STEPS, back_end)

    assert_trained_alike(run(gpu(threads=FEW_THREADS)), run(ReferenceExecutor()), 1e-4)


def test_a_step_that_overflows_changes_only_the_scale(gpu):
    config = packaged("digits", "data.batch_size=8", "amp=O2", "train.clip_norm=0.5", SCALED)
    with assembled(config) as experiment:
        experiment.step.set_sense_scale(2.0**40)
        results, states = train(
            experiment.step, list(islice(experiment.batches(1), STEPS)), gpu(threads=FEW_THREADS)
        )
    assert [bool(flag) for flag in results[1::3]] == [True] * STEPS
    assert results[-1] == 2.0 ** (40 - STEPS)
    assert all("scale" in name for name, (old, new) in states.items() if (old != new).any())


def test_the_context_chooses_the_gpu_and_lets_it_go(emulated, mode):
    layer = nn.Dense(8, 3, activation="tanh")
    x = Tensor(normal(5, 8))
    context.set_context(device_target="gpu")
    on_gpu = layer(x)
    launches = emulated.counts["launches"]
    context.set_context(device_target="CPU")
    assert abs(layer(x) - on_gpu).max() < 1e-6
    assert emulated.counts["launches"] == launches > 0
