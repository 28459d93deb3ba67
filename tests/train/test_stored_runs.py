"""Every release opens the run folders of all earlier ones. These fixtures never change."""

import shutil
from pathlib import Path

import pytest

import mstrain
from mstrain.config import load
from mstrain.report import write_report
from mstrain.runs.checkpoints import checkpoint_paths, read_checkpoint
from mstrain.runs.folder import RunFolder
from mstrain.train.build.experiment import configured, load_data
from mstrain.train.build.objective import build_objective
from mstrain.train.evaluation import evaluate
from tests.train.runs import Listener, checkpoints, step_rows, weights

RUN_V1 = Path(__file__).parents[1] / "fixtures" / "run_v1"


def test_its_model_gives_the_metrics_of_its_summary():
    folder, config = RunFolder(RUN_V1), load(RUN_V1 / "config.yaml", ["mode=pynative"])
    with configured(config):
        objective = build_objective(config, folder.description()).objective
        for name, parameter in objective.parameters_dict().items():
            parameter.set_data(weights(RUN_V1)[name])
        metrics = evaluate(objective, load_data(config).eval, 128)
    assert metrics == pytest.approx(folder.summary()["eval"], rel=5e-3)  # it computes in float16


def test_it_has_a_report(tmp_path):
    write_report([RUN_V1], tmp_path / "report.html")
    accuracy = RunFolder(RUN_V1).summary()["eval"]["accuracy"]
    assert f"{accuracy:.2%}" in (tmp_path / "report.html").read_text("utf-8")


def test_its_checkpoints_are_whole():
    paths = checkpoint_paths(RunFolder(RUN_V1))
    assert [read_checkpoint(path).tally.step for path in paths] == [20, 30]


def test_it_goes_on_as_it_did_when_it_was_made(tmp_path):
    out, listener = shutil.copytree(RUN_V1, tmp_path / "moved"), Listener()
    checkpoints(out)[-1].unlink()
    summary = mstrain.run(out / "config.yaml", out=out, resume=True, callback=listener)
    assert "after step 20" in listener.notes[0]
    stored = RunFolder(RUN_V1).summary()
    assert summary["skipped_steps"] == stored["skipped_steps"]
    assert summary["eval"]["loss"] == pytest.approx(stored["eval"]["loss"], rel=1e-2)
    losses = [[row["loss"] for row in step_rows(each)] for each in (out, RUN_V1)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)
