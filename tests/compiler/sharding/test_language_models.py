"""Compound operations under sharding."""

import numpy as np
import pytest

from mstrain import Parameter, nn, ops
from mstrain.core.dtypes import int32
from tests.compiler.sharding.simulation import assert_sharded_equals_whole, kinds
from tests.compiling import normal


class Attending(nn.Cell):
    def construct(self, query, key, segments):
        return ops.attention(query, key, key * 2, causal=True, segments=segments, dropout=0.2)


class Objective(nn.Cell):
    def __init__(self, strategy):
        super().__init__()
        self.scales = Parameter(normal(4, 3))
        self.attending = Attending().shard(strategy) if strategy else Attending()

    def construct(self, x, segments):
        mixed = self.attending(x * self.scales, x[:, :, ::2] * self.scales[:2], segments)
        return ops.sin(mixed).mean()


@pytest.mark.parametrize(
    "strategy", [None, [[1, 1, 2, 1], [1, 1, 2, 1], [1, 1]]], ids=["by samples", "by heads"]
)
def test_attention_with_dropout_is_that_of_one_device(strategy):
    objective = Objective(strategy)
    step = nn.TrainOneStepCell(objective, nn.Momentum(objective.trainable_params(), 0.1))
    segments = (np.arange(3 * 40).reshape(3, 40) // 17 % 4).astype(int32)
    mode = "semi_auto_parallel" if strategy else "data_parallel"
    settings = {"device_num": 2, "parallel_mode": mode, "tolerance": 2e-5, "floor": 1e-6}
    share, _ = assert_sharded_equals_whole(step, normal(3, 40, 4, 3), segments, **settings)
    (node,) = (each for each in share.graph.nodes if str(each.primitive) == "attention")
    assert node.size < 3 * 40 * 4 * 3
    assert strategy or set(kinds(share)) == {"AllReduce"}
