"""Steps that overflow, and runs that cannot be saved."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from mstrain.errors import RunError
from mstrain.runs.checkpoints import read_checkpoint
from tests.train.runs import LINE, Listener, checkpoints, same_bits, step_rows, weights

HALF = "network.fc.to_float=float16"


def spoiled(first, last, factor):
    spoiler = {"type": "Spoiler", "first": first, "last": last, "factor": factor}
    return LINE | {"network": [*LINE["network"], spoiler]}


@pytest.mark.parametrize("scale", [1, 128])
def test_a_nan_stops_the_run_at_its_exact_step(train, tmp_path, mode, scale, monkeypatch):
    monkeypatch.setenv("LINE_SAMPLES", "800")  # so that it falls within a group of steps
    settings = f"mode={mode}", f"optimizer.loss_scale={scale}", "train.checkpoint_every=30"
    with pytest.raises(RunError, match=r"the loss is NaN at step 47\."):
        train(spoiled(47, 47, "nan"), *settings, out=tmp_path)
    assert [row["loss"] is None for row in step_rows(tmp_path)] == [False] * 46 + [True]
    assert [read_checkpoint(path).progress["step"] for path in checkpoints(tmp_path)] == [30]
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("steps", [5, 8])
def test_weights_that_no_loss_has_shown_to_be_nan_are_never_saved(train, tmp_path, steps):
    config = LINE | {"network": [*LINE["network"], {"type": "BadSlope", "step": 5}]}
    with pytest.raises(RunError, match="not finite after step 5"):
        train(config, f"train.steps={steps}", "train.checkpoint_every=1", out=tmp_path)
    newest = read_checkpoint(checkpoints(tmp_path)[-1])
    assert newest.progress["step"] == 4
    assert np.isfinite(load_file(checkpoints(tmp_path)[-1])["fc.weight"]).all()


def test_the_best_epoch_outlasts_a_divergence(train, tmp_path):
    with pytest.raises(RunError, match="at step 5"):
        train(spoiled(5, 5, "nan"), out=tmp_path / "diverged")
    best = weights(tmp_path / "diverged", "checkpoints/best.safetensors")
    assert same_bits(best, weights(train(LINE, "train.epochs=1")))


@pytest.mark.parametrize(("scale", "scales"), [("{init: 64}", [64, 32, 16]), ("64", [64] * 3)])
def test_an_overflow_uses_up_its_batch_and_the_schedule_waits(train, mode, scale, scales):
    rates = "optimizer.learning_rate=[0.06, 0.05, 0.04, 0.03, 0.02, 0.01]"
    settings = f"mode={mode}", HALF, rates, f"optimizer.loss_scale={scale}", "train.ema=0.5"
    run = train(spoiled(2, 3, "inf"), *settings)
    steps = step_rows(run)
    assert (run["steps"], run["skipped_steps"]) == (6, 2)
    assert [row["skipped"] for row in steps] == [False, True, True, False, False, False]
    assert [row["learning_rate"] for row in steps] == [0.06, 0.05, 0.05, 0.05, 0.04, 0.03]
    assert [row["loss_scale"] for row in steps[:3]] == scales
    one, three = (train(spoiled(2, 3, "inf"), *settings, f"train.steps={n}") for n in (1, 3))
    before, after = (load_file(checkpoints(each)[-1]) for each in (one, three))
    moved = {name for name in before if before[name].tobytes() != after[name].tobytes()}
    assert moved <= {"scale/loss_scale", "scale/clean_steps", "random/counter"}


def test_a_hundred_overflows_in_a_row_end_the_run(train):
    settings = "mode=graph", HALF, "optimizer.loss_scale=64", "train.steps=110"
    assert train(spoiled(3, 101, "inf"), *settings)["skipped_steps"] == 99
    with pytest.raises(RunError, match="overflowed in 100 steps in a row, up to step 102,"):
        train(spoiled(3, 102, "inf"), *settings)


def test_a_run_that_skipped_every_step_says_so(train):
    listener = Listener()
    train(LINE, HALF, "optimizer.loss_scale=1e9", callback=listener)
    assert "nothing was learnt" in listener.notes[-1]
