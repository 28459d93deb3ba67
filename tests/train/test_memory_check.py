"""The quick bound on a step's memory."""

import pytest

from mstrain.config import load
from mstrain.errors import UsageError
from mstrain.runtime.capture import graph_of
from mstrain.runtime.context import planning_only
from mstrain.train.build import memory_check
from mstrain.train.build.dry_run import explain_step
from mstrain.train.build.experiment import assembled

CONVOLUTION = {"type": "Conv2d", "out_channels": 16, "kernel_size": 1}
CONFIG = {
    "data": {
        "type": "random",
        "input_shape": [1, 32, 32],
        "classes": 2,
        "samples": 64,
        "batch_size": 64,
    },
    "network": [*[CONVOLUTION, "BatchNorm2d", "ReLU"] * 6, "AdaptiveAvgPool2d", "Flatten", "Dense"],
    "loss": "CrossEntropyLoss",
    "optimizer": {"type": "SGD", "learning_rate": 0.1},
    "train": {"steps": 1},
}
SIX_IMAGES = 6 * 64 * 16 * 32 * 32 * 4


@pytest.mark.parametrize(
    "override",
    ["amp=O0", "amp=O3", "train.micro_batches=4", "train.freeze=['0', '1', '3', '4', '6', '7']"],
)
def test_no_plan_takes_less_than_the_bound(override):
    with planning_only(), assembled(load(CONFIG, [override])) as experiment:
        bound = memory_check.kept_bytes(graph_of(experiment.step, *experiment.batch))
        assert 0 < bound <= explain_step(experiment, False, False).compiled.peak_bytes


def test_a_step_far_over_the_limit_is_refused_unplanned(monkeypatch):
    monkeypatch.setattr(memory_check, "usable_memory", lambda swap=0: SIX_IMAGES - 1 + swap)
    monkeypatch.setattr(memory_check, "swap_bytes", lambda: 10 * SIX_IMAGES)
    with planning_only(), assembled(load(CONFIG)) as experiment:
        memory_check.check_memory(experiment)
        monkeypatch.setattr(memory_check, "swap_bytes", lambda: 0)
        monkeypatch.delattr(memory_check, "explain_step")
        with pytest.raises(UsageError, match="a step does not fit in memory"):
            memory_check.check_memory(experiment)
