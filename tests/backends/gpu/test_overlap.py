"""The gradients' sums run beside the backward pass. The peer is a twin with the same rows."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from mstrain import Tensor, nn, set_seed
from mstrain.backends.gpu import GpuExecutor, GpuTarget, open_device
from mstrain.backends.gpu.libraries.calls import library_call
from mstrain.backends.gpu.schedule.launch_grouping import grouped
from mstrain.backends.gpu.schedule.overlap import overlapped
from mstrain.compiler import make_plan
from mstrain.compiler.sharding import buckets
from tests.backends.gpu.checks import assert_same
from tests.compiler.sharding.simulation import share_of
from tests.compiling import normal

ROWS, LABELS = normal(8, 32), np.arange(8, dtype=np.int32)
BATCH = Tensor(np.tile(ROWS, (2, 1))), Tensor(np.tile(LABELS, 2))


def training_step():
    set_seed(0)
    network = nn.SequentialCell([nn.Dense(32, 32, activation="tanh") for _ in range(4)])
    optimizer = nn.Momentum(network.trainable_params(), 0.5, 0.9)
    step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.CrossEntropyLoss()), optimizer)
    return step.set_train(), network.trainable_params()


@pytest.fixture
def share(monkeypatch, graph_mode):
    """Rank 0's graph, with a bucket for each layer."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 33 * 32 * 4 + 8)
    return partial(share_of, parallel_mode="data_parallel", device_num=2, own_rows=(0, 1))


def test_the_last_layers_are_summed_while_the_first_are_computed(share):
    groups = grouped(make_plan(share(training_step()[0], *BATCH).graph, GpuTarget()))
    beside = [
        sum(library_call(group[0]) is not None for group in groups[start:end])
        for start, end in sorted(overlapped(groups).items())
    ]
    assert len(beside) >= 3
    assert beside == sorted(set(beside), reverse=True)
    assert beside[0] >= 5


@pytest.mark.parametrize("backwards", [False, True])
def test_overlapped_steps_train_as_one_device_does(share, emulate, backwards):
    gpu, streams = emulate(backwards), set()

    def all_reduce(sent, received):
        streams.add(gpu.current[-1].ptr)
        gpu.queue(gpu.current[-1].ptr, partial(np.multiply, sent._values, 2, received._values))

    (step, found), (alone, expected) = training_step(), training_step()
    rank = share(step, *BATCH)
    for channel in rank.channels:
        channel.communicator = SimpleNamespace(all_reduce=all_reduce)
    program = GpuExecutor(open_device(), GpuTarget()).compile(rank.graph)
    for _ in range(3):
        program([ROWS, LABELS])
        alone(*BATCH)
    assert streams - {open_device().stream.ptr}
    assert gpu.counts["replays"] == 2
    assert_same("weights", *([x.asnumpy() for x in each] for each in (found, expected)), 1e-5)
