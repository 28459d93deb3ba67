"""Which weights a run starts from, which it changes, and which it keeps."""

import numpy as np
import pytest

from mstrain.config import load
from mstrain.errors import UsageError
from mstrain.runtime import graph_of
from mstrain.train.build.experiment import assembled
from mstrain.train.progress import Goal, Progress
from tests.train.runs import (
    CONFIGS,
    EVERYTHING,
    LINE,
    SMALL,
    Listener,
    epoch_rows,
    same_bits,
    weights,
)

WORSENING = f"optimizer.learning_rate={[0.2] * 6 + [1.5] * 24}"
"""LINE improves for two epochs, and then overshoots."""


def test_early_stopping_keeps_the_best_epoch(train):
    run = train(LINE, WORSENING, "train.epochs=10", "train.early_stop=3")
    two_epochs = train(LINE, WORSENING)
    assert (run["steps"], run["stopped_early"], run["best"]["epoch"]) == (15, True, 2)
    assert same_bits(weights(run), weights(two_epochs))
    assert (run["train"], run["eval"]) == (two_epochs["train"], two_epochs["eval"])


def test_without_early_stopping_the_best_epoch_is_kept_beside_the_last(train):
    run = train(LINE, WORSENING, "train.epochs=4")
    best = weights(run, "checkpoints/best.safetensors")
    assert same_bits(best, weights(train(LINE, WORSENING)))
    assert run["eval"] == epoch_rows(run)[-1]["eval"]
    assert run["eval"]["loss"] > run["best"]["eval"]["loss"]


@pytest.mark.parametrize(
    ("rule", "values", "best", "last"),
    [
        (Goal("loss", False, patience=2), [3, 2, 2, 1, 1, 1, 0], 4, 6),
        (Goal("accuracy", True, patience=2), [0.5, 0.7, 0.6, 0.7, 0.9], 2, 4),
        (Goal("loss", False, 0.1, 2), [3, 2, 1.95, 1.9, 0], 4, 4),
        (Goal("loss", False, patience=2), [None, 2, None, None, 0], 2, 4),
    ],
)
def test_patience_counts_the_epochs_without_a_gain(rule, values, best, last):
    progress, remaining = Progress(), iter(values)
    while not progress.out_of_patience(rule):
        progress.close_epoch(
            progress.open_record() | {"eval": {rule.metric: next(remaining)}}, rule
        )
    assert (progress.best["epoch"], progress.last["epoch"]) == (best, last)


def test_early_stopping_needs_evaluation_data(train):
    with pytest.raises(UsageError, match="needs evaluation data"):
        train(CONFIGS / "momentum.yaml", "train.early_stop=2")


@pytest.mark.parametrize("patterns", ["[hidden, 'norm.*']", "'!head'", "['*', '!head.*']"])
def test_fine_tuning_changes_only_what_is_not_frozen(train, patterns):
    settings = "mode=pynative", "amp=O0", "train.steps=3", "optimizer.weight_decay=0.1"
    base = train(EVERYTHING, *settings)
    tuning = f"train.init_from={base['run_dir']}", f"train.freeze={patterns}", "seed=1"
    before, after = weights(base), weights(train(EVERYTHING, *settings, *tuning))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"head.weight", "head.bias"}


def test_the_gradients_of_frozen_parameters_are_not_computed():
    def products(*overrides):
        with assembled(load(SMALL, overrides)) as experiment:
            nodes = graph_of(experiment.step, *experiment.batch).live_nodes()
        return sum(
            node.primitive is not None and node.primitive.name == "contract" for node in nodes
        )

    assert (products(), products("train.freeze=hidden")) == (5, 3)


def test_a_head_for_other_classes_is_reset_and_any_other_mismatch_refused(train):
    base, listener = train(SMALL, "train.steps=1"), Listener()
    data = {"type": "random", "samples": 8, "input_shape": [1, 8, 8], "classes": 3}
    source = f"train.init_from={base['run_dir']}"
    tuned = train(SMALL | {"data": data}, source, "train.freeze=hidden", callback=listener)
    assert "`head` was reset" in listener.notes[0]
    assert np.array_equal(weights(tuned)["hidden.weight"], weights(base)["hidden.weight"])
    with pytest.raises(UsageError, match=r"`hidden\.weight` has shape"):
        train(SMALL, source, "network.hidden.out_channels=8")
