import numpy as np
import pytest

import mstrain as ms
from mstrain import amp, nn, ops
from mstrain.backends.cpu.executor import CpuExecutor
from mstrain.core import random
from mstrain.core.shapes import Spec
from mstrain.runtime import graph_of
from tests.compiler.sharding.simulation import assert_sharded_equals_whole
from tests.compiling import normal


class Block(nn.Cell):
    def __init__(self, width, norm=nn.BatchNorm1d):
        super().__init__()
        self.body = nn.SequentialCell(
            nn.Dense(width, 4 * width, has_bias=False),
            norm(4 * width),
            nn.GELU(),
            nn.Dropout(p=0.3),
            nn.Dense(4 * width, width),
        )

    def construct(self, x):
        return x + self.body(x)


def make_step(recompute, width=4, blocks=2, level="O0", norm=nn.BatchNorm1d, **options):
    ms.set_seed(1)
    net = nn.SequentialCell([Block(width, norm).recompute(recompute) for _ in range(blocks)])
    amp.auto_mixed_precision(net, level, ms.bfloat16)
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer, **options)
    return net, step.set_train()


@pytest.mark.parametrize("options", [{}, {"level": "O2"}, {"micro_batches": 2}])
def test_training_is_the_same_with_the_same_draws_and_statistics(mode, options):
    states = []
    for recompute in False, True:
        net, step = make_step(recompute, **options)
        for _ in range(2):
            step(normal(8, 4), normal(8, 4) ** 2)
        states.append([each.asnumpy() for each in (*net.get_parameters(), random.counter)])
    for plain, recomputed in zip(*states, strict=True):
        np.testing.assert_allclose(recomputed, plain, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, lambda width: nn.LayerNorm((width,))])
def test_the_planned_peak_falls(norm):
    batch = Spec((8192, 32), ms.float32)
    plain, recomputed = (
        CpuExecutor(threads=2)
        .explain(graph_of(make_step(flag, 32, 8, norm=norm)[1], batch, batch))
        .peak_bytes
        for flag in (False, True)
    )
    assert recomputed < 0.4 * plain


def test_nested_cells_closures_and_second_derivatives(mode):
    class Outer(nn.Cell):
        def __init__(self):
            super().__init__()
            self.inner = nn.Dense(3, 3, activation="tanh")

        def construct(self, x, same, other):
            return {"y": self.inner(x) * ops.sin(same) * other(), "n": x.argmax()}

    found = []
    for flag in False, True:
        ms.set_seed(0)
        cell = Outer().recompute(flag)
        cell.inner.recompute(flag)
        slope = ms.grad(lambda x, cell=cell: cell(x, x, lambda: x * x)["y"])
        found.append(ms.grad(slope, 0, cell.trainable_params())(normal(2, 3)))
    for plain, recomputed in zip(*([x, *weights] for x, weights in found), strict=True):
        np.testing.assert_allclose(recomputed.asnumpy(), plain.asnumpy(), rtol=1e-5, atol=1e-6)


def test_under_data_parallelism():
    arrays = normal(6, 4), normal(6, 4) ** 2
    settings = {"device_num": 2, "parallel_mode": "data_parallel", "tolerance": 1e-4}
    assert_sharded_equals_whole(make_step(True)[1], *arrays, floor=1e-6, **settings)
