"""`check` and `explain` for ranks and GPUs that are not there."""

import json
import sys
from pathlib import Path

import pytest

from mstrain.config.packaged import packaged_configs
from tests.config.helpers import command, workplace  # noqa: F401

SHARDED = packaged_configs()["sharded_lars"]


def explained(*arguments):
    return json.loads(command("explain", *arguments, "--json").stdout)


@pytest.mark.parametrize("name", ["check", "explain", "run"])
@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("mode=pynative", "cannot divide cell `fc` (Dense) in pynative mode"),
        ("network.fc.shard=[2, 1]", "cell `fc` (Dense) cannot be sharded by [2, 1]"),
        ("network.1.shard=[[0, 1]]", "cell `1` (ReLU) cannot be sharded by"),
        ("network.1.shard=[[4]]", "of cell '1' (ReLU) has 1 numbers"),
        ("network.fc.shard=[[1, 1], [3, 1]]", "(Dense) cuts axis 0 of 'fc.weight' into 3"),
        ("network.fc.shard=[[1, 2], [1, 4]]", "they run side by side"),
        ("parallel.device_num=2", "of cell 'fc' (Dense) needs a multiple of 4 devices"),
        ("loss.shard=[[4, 1]]", "of cell 'loss' (SoftmaxCrossEntropyWithLogits) has 1 lists"),
        ("parallel.device_num=null", "`parallel` needs `device_num`"),
    ],
)
def test_a_bad_division_is_refused_before_training(name, override, words):
    result = command(name, SHARDED, override)
    assert result.exit_code == 2
    assert words in result.stderr
    assert not Path("runs").exists()


def test_strategies_that_are_ignored_are_mentioned():
    assert "no effect" in command("check", SHARDED, "parallel.mode=data_parallel").stderr
    assert command("check", SHARDED).stderr == ""


@pytest.mark.parametrize(("rank", "rows", "peer"), [(0, [0, 32], 2), (3, [32, 64], 1)])
def test_a_rank_holds_half_the_weight(rank, rows, peer):
    step = explained(SHARDED, "--rank", rank)
    parts = {each["name"]: each["part"] for each in step["tensors"]}
    assert parts["fc.weight"] == parts["moments.fc.weight"] == [rows, [0, 32]]
    sums = [(x["ranks"], x["bytes"]) for x in step["collectives"] if x["kind"] == "AllReduce"]
    assert (sorted([rank, peer]), 32 * 32 * 4) in sums
    assert [x["kind"] for x in step["kernels"]].count("collective") == len(step["collectives"])


def test_the_tables_show_layouts_bytes_and_times():
    shown = command("explain", SHARDED, "--rank", 3, "--profile").stdout
    rows = [" ".join(line.split()) for line in shown.splitlines()]
    assert "fc.weight variable 64x32 2x1 [32:64, 0:32]" in rows
    assert "AllReduce 1 3 float32 4,096 1 fc" in rows
    assert rows[-1].startswith("Rank 3 of 4: ")
    assert rows[-1].endswith("ms a step without them.")


def test_a_sharded_optimizer_scatters_gradients_and_gathers_weights():
    overrides = "network.fc.out_channels=4096", "parallel={device_num: 2, shard_optimizer: true}"
    step = explained("base.yaml", "mode=graph", *overrides)
    assert {"ReduceScatter", "AllGather"} <= {each["kind"] for each in step["collectives"]}


@pytest.mark.parametrize(("config", "words"), [(SHARDED, "0 to 3"), ("base.yaml", "one device")])
def test_a_rank_that_does_not_exist_is_refused(config, words):
    result = command("explain", config, "--rank", 4)
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_a_gpu_step_is_planned_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert command("check", SHARDED, "device=gpu").exit_code == 0
    kinds = {each["kind"] for each in explained(SHARDED, "device=gpu")["kernels"]}
    assert {"call", "collective"} <= kinds
    assert "library call" in command("explain", "base.yaml", "device=gpu").stdout


def test_chained_kernels_share_a_number():
    data = "data={samples: 64, batch_size: 64, input_shape: [32, 32, 32]}"
    network = "network=[&c {type: Conv2d, out_channels: 32, kernel_size: 3}, *c, Flatten, Dense]"
    kernels = explained("base.yaml", data, network)["kernels"]
    chain = next(each["chain"] for each in kernels if each["chain"] and each["kind"] == "transform")
    first = [number for number, each in enumerate(kernels) if each["chain"] == chain]
    assert len(first) > 1
    assert first == list(range(first[0], first[-1] + 1))
