"""Class weights against the loss written out in NumPy, and each class's own scores."""

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support
from sklearn.utils import compute_class_weight

import mstrain
from mstrain.errors import UsageError
from tests.tasks.cases import config_for, problem

X, NUMBERS = problem("binary", 120, seed=0)
Y = np.array(["Fraud", "ok"])[NUMBERS]
BALANCED = compute_class_weight("balanced", classes=np.arange(2), y=NUMBERS)


def trained(train, kind, data, *overrides):
    summary = train(config_for(kind), *overrides, data=data, eval_data=data)
    run = mstrain.load_run(summary["run_dir"])
    assert run.evaluate(data) == summary["eval"]
    return summary, run, run.network(data[0]).asnumpy().astype(float)


def surprise(logits, yes):
    return np.logaddexp(0, np.where(yes, -logits, logits))


@pytest.mark.parametrize(("given", "weights"), [("Balanced", BALANCED), ("{fraud: 9}", [9, 1])])
def test_cross_entropy_weighs_classes(train, given, weights):
    loss = f"loss={{type: CrossEntropyLoss, weight: {given}}}"
    summary, _, logits = trained(train, "binary", (X, Y), loss)
    losses = np.logaddexp(*logits.T) - logits[np.arange(120), NUMBERS]
    wanted = np.average(losses, weights=np.take(weights, NUMBERS))
    assert summary["eval"]["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(
    ("given", "weights"), [("weight: balanced", BALANCED), ("pos_weight: 5", [1, 5])]
)
def test_a_binary_loss_weighs_samples_with_one_logit_or_two(train, given, weights, width):
    loss = f"loss={{type: BCEWithLogitsLoss, {given}}}"
    summary, _, logits = trained(train, "binary", (X, Y), loss, f"network.out_channels={width}")
    losses = surprise(logits, NUMBERS[:, None] == np.arange(2)[-width:]).mean(1)
    assert summary["eval"]["loss"] == pytest.approx(
        (losses * np.take(weights, NUMBERS)).mean(), rel=1e-5
    )


def test_flags_are_balanced_each_by_itself(train):
    x, y = problem("multilabel", 120, seed=0)
    loss = "loss={type: BCEWithLogitsLoss, weight: balanced}"
    summary, _, logits = trained(train, "multilabel", (x, y), loss)
    losses = surprise(logits, y) * np.where(y, (1 - y).sum(0) / y.sum(0), 1)
    assert summary["eval"]["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert [each["count"] for each in summary["per_class"].values()] == y.sum(0).tolist()


def test_each_class_has_its_own_scores(train):
    summary, run, _ = trained(train, "binary", (X, Y), "train.early_stop=2")
    precision, recall, _, count = precision_recall_fscore_support(Y, run.predict(X))
    assert list(summary["per_class"]) == ["Fraud", "ok"]
    found = [list(each.values()) for each in summary["per_class"].values()]
    np.testing.assert_allclose(found, np.transpose([precision, recall, count]))
    assert summary["eval_chose_epoch"]


def test_an_unknown_class_is_named(train):
    with pytest.raises(UsageError, match="no class `frod`; did you mean `Fraud`"):
        train(config_for("binary"), "loss={type: CrossEntropyLoss, weight: {frod: 2}}", data=(X, Y))


@pytest.mark.parametrize("loss", ["CrossEntropyLoss", "BCEWithLogitsLoss"])
def test_the_baselines_loss_is_the_best_constants_under_the_weights(train, loss):
    summary, _, _ = trained(train, "binary", (X, Y), f"loss={{type: {loss}, weight: balanced}}")
    assert summary["baseline"]["loss"] == pytest.approx(np.log(2), rel=1e-5)
    assert summary["baseline"]["accuracy"] == pytest.approx(NUMBERS.mean())
