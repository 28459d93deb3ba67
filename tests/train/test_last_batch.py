"""Batches that are too small for BatchNorm."""

import numpy as np
import pytest

from mstrain.errors import UsageError
from tests.tasks.cases import config_for
from tests.train.runs import Listener

NORMED = config_for("regression") | {
    "network": [{"type": "Dense", "out_channels": 8}, "BatchNorm1d", "Dense"]
}


def line(samples):
    x = np.random.default_rng(samples).normal(size=(samples, 3))
    return {"data": (x, x.sum(1)), "eval_data": (x, x.sum(1))}


def test_a_last_batch_of_one_does_not_spoil_the_statistics(train):
    listener, longer = Listener(), "train.epochs=150"
    dropped = train(NORMED, longer, **line(33), callback=listener)
    kept = train(NORMED, longer, "data.drop_remainder=false", **line(33))
    assert (dropped["steps"], kept["steps"]) == (150, 300)
    assert dropped["eval"]["rmse"] < kept["eval"]["rmse"] / 2
    assert any("a last batch of 1" in note for note in listener.notes)


@pytest.mark.parametrize(
    ("samples", "override", "steps"),
    [
        (50, "seed=0", 2),
        (50, "data.drop_remainder=true", 1),
        (20, "data.drop_remainder=true", 1),
        (33, "network=Dense", 2),
        (33, "train.freeze=['1']", 2),
    ],
)
def test_other_last_batches_are_kept_unless_the_config_says(train, samples, override, steps):
    assert train(NORMED, override, "train.epochs=1", **line(samples))["steps"] == steps


@pytest.mark.parametrize("override", ["data.batch_size=1", "train.micro_batches=20"])
def test_one_value_a_channel_is_refused(train, override):
    with pytest.raises(UsageError, match="`1` would see one value a channel"):
        train(NORMED, override, **line(64))
