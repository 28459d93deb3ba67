"""Each task's metrics and baseline, against scikit-learn's."""

import numpy as np
import pytest
from sklearn import metrics as sk

import mstrain
from mstrain.errors import UsageError
from mstrain.tasks.metrics import ranking
from mstrain.train import evaluation
from tests.tasks.cases import BASE, KINDS, config_for, problem
from tests.train.runs import epoch_rows


def expected(kind, x, y, guess):
    """`guess` holds probabilities, or for numbers the predictions."""
    if kind in ("regression", "autoencoder"):
        y, average = (x, "variance_weighted") if y is None else (y, "uniform_average")
        return {
            "rmse": sk.mean_squared_error(y, guess) ** 0.5,
            "mae": sk.mean_absolute_error(y, guess),
            "r2": sk.r2_score(y, guess, multioutput=average),
        }
    if kind == "multilabel":
        return {
            "f1": sk.f1_score(y, guess > 0.5, average="macro", zero_division=0),
            "average_precision": sk.average_precision_score(y, guess),
        }
    y, shares = y.ravel(), guess.reshape(y.size, -1)
    chosen = shares.argmax(1)
    scores = {"accuracy": sk.accuracy_score(y, chosen)}
    if kind == "language_model":
        return scores | {"perplexity": np.exp(sk.log_loss(y, shares))}
    f1 = sk.f1_score(y, chosen, average="macro")
    if kind == "segmentation":
        return scores | {"iou": sk.jaccard_score(y, chosen, average="macro"), "dice": f1}
    scores |= {"balanced_accuracy": sk.balanced_accuracy_score(y, chosen), "f1": f1}
    if kind == "classification":
        return scores | {"auc": sk.roc_auc_score(y, shares, multi_class="ovr")}
    rarer = sk.average_precision_score(y == 0, shares[:, 0])
    return scores | {"auc": sk.roc_auc_score(y, shares[:, 1]), "average_precision": rarer}


def guesses(kind, run, x):
    if kind == "language_model":  # `probabilities` has only the last position
        logits = run.network(x).asnumpy().astype(float)
        return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    return run.predict(x) if kind in ("regression", "autoencoder") else run.probabilities(x)


def metrics_only(scores):
    return {name: value for name, value in scores.items() if name not in ("loss", "samples")}


@pytest.mark.parametrize("kind", KINDS)
def test_metrics_and_baseline_are_scikit_learns_whatever_the_batches(kind, train, monkeypatch):
    (x, y), held = problem(kind, 150, seed=0), problem(kind, 97, seed=1)
    summary = train(config_for(kind), data=(x, y), eval_data=held)
    wanted = expected(kind, *held, guesses(kind, mstrain.load_run(summary["run_dir"]), held[0]))
    assert metrics_only(summary["eval"]) == pytest.approx(wanted, rel=1e-5)

    monkeypatch.setattr(evaluation, "SCORED_VALUES", 100)
    again = mstrain.load_run(summary["run_dir"], "data.batch_size=7").evaluate(held)
    assert again == pytest.approx(summary["eval"], rel=1e-4)

    if kind in ("regression", "multilabel", "autoencoder"):
        usual = (x if y is None else y).mean(0, float)
    else:
        usual = np.bincount(y.ravel()) / y.size
    rows = held[1].size if kind in ("segmentation", "language_model") else 97
    naive = expected(kind, *held, np.tile(usual, (rows, 1)))
    assert metrics_only(summary["baseline"]) == pytest.approx(naive, rel=1e-5, abs=1e-6)


def test_added_metrics_are_scikit_learns_and_may_stop_a_run(train):
    (x, y), (held_x, held_y) = (problem("classification", 120, seed) for seed in (0, 1))
    added = "metrics=[Top5, precision, recall]", "train.early_stop={patience: 9, metric: TOP5}"
    config = config_for("classification")
    summary = train(config, *added, "train.epochs=4", data=(x, y), eval_data=(held_x, held_y))
    shares = mstrain.load_run(summary["run_dir"]).probabilities(held_x)
    macro = sk.precision_recall_fscore_support(held_y, shares.argmax(1), average="macro")
    found = [summary["eval"][name] for name in ("top5", "precision", "recall")]
    assert found == pytest.approx([sk.top_k_accuracy_score(held_y, shares, k=5), *macro[:2]])
    assert found[0] == max(row["eval"]["top5"] for row in epoch_rows(summary))
    with pytest.raises(UsageError, match="the task classification has no `rmse`"):
        train(config, "metrics=rmse", data=(x, y))


def test_a_class_that_the_loss_ignores_is_not_scored(train):
    (x, y), (held_x, held_y) = (problem("segmentation", 20, seed) for seed in (0, 1))
    loss = "loss={type: CrossEntropyLoss, ignore_index: 0}"
    summary = train(config_for("segmentation"), loss, data=(x, y), eval_data=(held_x, held_y))
    right = mstrain.load_run(summary["run_dir"]).predict(held_x) == held_y
    assert summary["eval"]["accuracy"] == pytest.approx(right[held_y != 0].mean())


def test_a_ranking_is_undefined_for_one_class_or_too_many_values(train, monkeypatch):
    x, y = problem("binary", 200, seed=0)
    run = mstrain.load_run(train(config_for("binary"), data=(x, y))["run_dir"])
    assert run.evaluate((x[y == 1], y[y == 1]))["auc"] is None
    monkeypatch.setattr(evaluation, "SCORED_VALUES", 100)
    monkeypatch.setattr(ranking, "MOST_KEPT", 399)
    assert run.evaluate((x, y))["auc"] is None


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("binary", "BCEWithLogitsLoss"),
        ("multilabel", "BCEWithLogitsLoss"),
        ("regression", "L1Loss"),
        ("segmentation", "CrossEntropyLoss"),
    ],
)
def test_the_task_follows_from_the_data_and_the_loss(kind, loss, train):
    config = config_for(kind)
    implied = BASE | {"network": config["network"], "loss": loss}
    assert train(implied, data=problem(kind, 30, seed=0))["task"] == config["task"]
