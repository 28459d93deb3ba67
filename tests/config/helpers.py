"""Writing configs, and looking at what they become."""

import json
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import mstrain
from mstrain.cli import main
from mstrain.config import load
from mstrain.core import registry
from mstrain.errors import UsageError
from mstrain.train.build.experiment import assembled

BASE = """\
mode: pynative
data: {type: random, samples: 8, input_shape: [6], classes: 3, batch_size: 4}
network:
  - {name: fc, type: Dense, out_channels: 5}
  - ReLU
  - Dense
loss: CrossEntropyLoss
optimizer:
  type: Momentum
  learning_rate: 0.1
  momentum: 0.8
train: {steps: 2}
"""
"""Two steps make an epoch."""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Work in a new folder that holds base.yaml, and forget plugins' types afterwards."""
    monkeypatch.chdir(tmp_path)
    write("base.yaml", BASE)
    for kind in registry.KINDS:
        types = registry._types[kind].items()
        built_in = {key: each for key, each in types if each[1].__module__.startswith("mstrain.")}
        monkeypatch.setitem(registry._types, kind, built_in)


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def extended(text):
    return write("child.yaml", "extends: base.yaml\n" + dedent(text).lstrip("\n"))


def resolved(*overrides, config="base.yaml"):
    return load(config, overrides).written()


def experiment(*overrides, config="base.yaml"):
    with assembled(load(config, overrides)) as built:
        return built


def shapes(*overrides, config="base.yaml"):
    """The shape of each trained parameter, by name."""
    network = experiment(*overrides, config=config).network
    return {parameter.name: parameter.shape for parameter in network.trainable_params()}


def refusal(*overrides, config="base.yaml"):
    with pytest.raises(UsageError) as caught:
        experiment(*overrides, config=config)
    return str(caught.value)


def trained(*overrides, config="base.yaml"):
    """The folder of a finished run."""
    return Path(mstrain.run(config, *overrides)["run_dir"])


def weights(run):
    return load_file(run / "model.safetensors")


def logged(run, column):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[column] for row in rows if "learning_rate" in row]


def command(*arguments, **options):
    """The result of the command line. An exception that would show a traceback fails the test."""
    arguments = [str(each) for each in arguments]
    return CliRunner().invoke(
        main, arguments, catch_exceptions=False, prog_name="mstrain", **options
    )
