"""Cross-validation, against each fold's own run and scikit-learn's metrics."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn import metrics

import mstrain
from mstrain.cli import main
from mstrain.errors import UsageError
from mstrain.train.callbacks import Callback

K = 3
WIDE = ["Dense"]
BY_IDS = [
    {"type": "Embedding", "embedding_size": 2, "inputs": "input.categories"},
    {"type": "Flatten", "name": "ids"},
    {"type": "Concat", "inputs": ["ids", "input.numbers"]},
    "Dense",
]
JOBS = {
    "classes": ("classification", "kind", "CrossEntropyLoss", WIDE),
    "one logit": (
        "classification",
        "big",
        "BCEWithLogitsLoss",
        {"type": "Dense", "out_channels": 1},
    ),
    "values": ("regression", "price", "MSELoss", WIDE),
    "ids": ("regression", "price", "MSELoss", BY_IDS),
}


def table(rows, seed):
    rng = np.random.default_rng(seed)
    size, colour = (
        rng.normal(50, 9, rows).round(3),
        rng.choice(["blue", "red"], rows).astype(object),
    )
    colour[:2] = "green", "pink"  # a fold that holds one of them out has never seen it
    price = (3 * size + 20 * (colour == "red") + rng.normal(0, 5, rows)).round(2)
    kind = np.array(["=low", "mid", "top"])[np.digitize(price, [145, 175])]
    columns = {"size": size, "colour": colour, "price": price, "kind": kind}
    return pd.DataFrame(columns | {"big": np.where(price > 160, "yes", "no")})


def config(folder, job="values", **data):
    task, label, loss, network = JOBS[job]
    data = {"type": "csv", "path": folder / "train.csv", "label": label, "folds": K} | data
    return {
        "mode": "pynative",
        "task": task,
        "data": {"features": ["size", "colour"]} | data,
        "network": network,
        "loss": loss,
        "optimizer": {"type": "SGD", "learning_rate": 0.1},
        "train": {"epochs": 2},
    }


def cli(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    table(90, 0).to_csv(folder / "train.csv", index=False)
    table(25, 1).to_csv(folder / "new.csv", index=False)
    return folder


@pytest.fixture(scope="module", params=JOBS)
def trained(request, folder):
    """The run's folder, its summary, its label, and what gives a run's numbers for a table."""
    job, out = request.param, folder / request.param
    summary = mstrain.run(config(folder, job, test_path=folder / "new.csv"), out=out)
    method = "predict" if JOBS[job][0] == "regression" else "probabilities"
    return (
        out,
        summary,
        JOBS[job][1],
        lambda run, rows: getattr(mstrain.load_run(run), method)(rows),
    )


def score(truth, numbers):
    if numbers.ndim == 1:
        return "rmse", metrics.root_mean_squared_error(truth, numbers)
    shares = numbers[:, 1] if numbers.shape[1] == 2 else numbers / numbers.sum(1, keepdims=True)
    return "auc", metrics.roc_auc_score(truth, shares, multi_class="ovr")


def test_each_row_is_scored_by_the_model_that_never_saw_it(trained):
    out, summary, label, numbers_of = trained
    rows, written = table(90, 0), pd.read_csv(out / "out_of_fold.csv")
    assert written["row"].tolist() == list(range(1, 91))
    numbers = written.filter(regex="^p_") if label != "price" else written["prediction"]
    each = []
    for fold in range(1, K + 1):
        held = (written["fold"] == fold).to_numpy()
        own = numbers_of(out / f"folds/{fold}", rows[held])
        assert numbers[held].to_numpy() == pytest.approx(own, rel=1e-5)
        fitted = json.loads((out / f"folds/{fold}/run.json").read_text())["data"]
        assert fitted["mean"][0] == pytest.approx(rows["size"][~held].mean())
        each.append(score(rows[label][held], own)[1])
    name, pooled = score(rows[label], numbers.to_numpy())
    assert summary["eval"][name] == pytest.approx(pooled, rel=1e-5)
    assert summary["eval_std"][name] == pytest.approx(np.std(each, ddof=1), rel=1e-4)
    assert summary["baseline"]["samples"] == summary["eval"]["samples"] == 90
    assert json.loads(cli("eval", out, "--json"))["eval"] == summary["eval"]


def test_new_data_gets_the_mean_of_the_folds(trained, folder, tmp_path):
    (out, summary, label, numbers_of), rows = trained, table(25, 1)
    mean = np.mean([numbers_of(out / f"folds/{n + 1}", rows) for n in range(K)], axis=0)
    assert numbers_of(out, rows) == pytest.approx(mean, rel=1e-5)
    cli("predict", out, folder / "new.csv", "--out", tmp_path / "p.csv")
    written = pd.read_csv(tmp_path / "p.csv").filter(regex="^p_" if mean.ndim > 1 else "prediction")
    assert written.to_numpy().squeeze() == pytest.approx(mean, rel=1e-5)
    name, expected = score(rows[label], mean)
    assert summary["test"][name] == pytest.approx(expected, rel=1e-5)
    assert (
        json.loads(cli("eval", out, "--data", folder / "new.csv", "--json"))["eval"]
        == summary["test"]
    )
    assert "test" not in json.loads((out / "folds/1/summary.json").read_text())


def test_the_exported_model_is_the_whole_ensemble(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    (out, _, label, numbers_of), rows = trained, table(25, 1)
    cli("export", out, "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    lists = session.get_modelmeta().custom_metadata_map
    cells = pd.get_dummies(rows[["size", "colour"]], prefix_sep="=")[json.loads(lists["columns"])]
    feed = {session.get_inputs()[0].name: cells.to_numpy(np.float32)}
    if "categories" in lists:
        names = json.loads(lists["categories"])
        feed["categories"] = np.int32([[names.index(f"colour={x}")] for x in rows["colour"]])
    output = session.run(None, feed)[0]
    if label != "price":
        output = np.exp(output if output.shape[1] > 1 else np.hstack([0 * output, output]))
        output /= output.sum(1, keepdims=True)
    assert output.squeeze() == pytest.approx(numbers_of(out, rows), rel=1e-4)


def test_a_run_that_dies_in_a_fold_goes_on_to_the_same_end(folder, train, tmp_path):
    class Dying(Callback):
        def began_fold(self, number, folds):
            self.fold = number

        def finished_epoch(self, record):
            if self.fold == 2:
                raise SystemExit

    whole, out = train(config(folder)), tmp_path / "killed"
    with pytest.raises(SystemExit):
        train(config(folder), out=out, callback=Dying())
    with pytest.raises(UsageError, match="finish the run with --resume"):
        mstrain.load_run(out)
    for change in "data.folds=4", "data.folds=null", "seed=3":
        with pytest.raises(UsageError, match="cannot resume"):
            train(config(folder), change, out=out, resume=True)
    with pytest.raises(UsageError, match="never overwritten"):
        train(config(folder), out=out)
    assert train(config(folder), out=out, resume=True)["eval"] == whole["eval"]
    longer = train(config(folder), "train.epochs=3", out=out, resume=True)
    assert longer["eval"] == train(out / "config.yaml")["eval"] != whole["eval"]
    shutil.move(out, tmp_path / "moved")
    assert mstrain.load_run(tmp_path / "moved").evaluate() == longer["eval"]
    cli("report", tmp_path / "moved", "--out", tmp_path / "page.html")
    assert "out of fold" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("rule", ["group", "time", "copies"])
def test_folds_respect_groups_time_and_copies(train, tmp_path, rule):
    rows = table(60, 2).assign(key=np.arange(60) // 3)
    if rule == "copies":
        rows = rows.iloc[np.arange(60) // 3 * 3].reset_index(drop=True)
    rows = rows.sample(frac=1, random_state=0).reset_index(drop=True)
    rows.loc[0, "price"] = None
    rows.to_csv(tmp_path / "train.csv", index=False)
    split = "auto" if rule == "copies" else {rule: "key"}
    train(config(tmp_path, split=split), out=tmp_path / "run")
    written = pd.read_csv(tmp_path / "run/out_of_fold.csv")
    held = rows.iloc[written["row"] - 1].assign(fold=written["fold"].to_numpy())
    assert written["label"].to_numpy() == pytest.approx(held["price"], rel=1e-5)
    assert set(held.groupby("key")["fold"].nunique()) == {1}
    if rule == "time":
        assert held.sort_values("key")["fold"].is_monotonic_increasing
        assert held["key"].min() > 0


def test_a_packaged_sources_own_evaluation_data_becomes_the_test(folder, train):
    digits = config(folder, "classes") | {"data": {"type": "digits", "folds": 2}}
    changes = "network=[Flatten, Dense]", "data.batch_size=512", "train.early_stop=1"
    summary = train(digits, *changes)
    assert (summary["eval"]["samples"], summary["test"]["samples"]) == (1437, 360)
    assert summary["eval_chose_epoch"]
    assert mstrain.load_run(summary["run_dir"]).evaluate() == summary["eval"]


def test_what_cannot_be_averaged_is_refused_before_a_folder_is_made(folder, train, tmp_path):
    with pytest.raises(UsageError, match="take `folds` out"):
        train(config(folder), "task=autoencoder", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_predictions_name_their_labels_and_their_rows(task, train, tmp_path):
    rows = table(30, 0).assign(id=["NA", *(f"{n:03}" for n in range(29))])
    rows = rows.assign(wide=1.0 * (rows["size"] > 50), red=1.0 * (rows["colour"] == "red"))
    rows.loc[4, "wide"] = None
    rows.to_csv(path := tmp_path / "train.csv", index=False)
    summary = train(config(tmp_path, label=["wide", "red"]) | {"task": task}, out=tmp_path / "run")
    cli("predict", tmp_path / "run", path, "--out", tmp_path / "new.csv")
    predictions = ["prediction_wide", "prediction_red"]
    assert [*pd.read_csv(tmp_path / "new.csv")] == [*predictions, "id"]
    written = pd.read_csv(tmp_path / "run/out_of_fold.csv", dtype=str, keep_default_na=False)
    assert [*written] == ["row", "fold", *predictions, "label_wide", "label_red", "id"]
    assert [*written["id"]] == [*rows["id"].drop(4)]
    if task == "multilabel":
        assert [*summary["per_class"]] == ["wide", "red"]
