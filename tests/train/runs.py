"""Small experiments, and ways to look into the folders that they leave."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import load_file

from mstrain.train.callbacks import Callback

CONFIGS = Path(__file__).parents[2] / "configs"
PLUGIN = str(Path(__file__).with_name("plugin.py"))

LINE = {
    "plugins": [PLUGIN],
    "mode": "pynative",
    "data": {"type": "line", "batch_size": 8},
    "network": [{"name": "fc", "type": "Dense", "weight_init": "zeros", "bias_init": "zeros"}],
    "loss": "MSELoss",
    "optimizer": {"type": "SGD", "learning_rate": 0.1},
    "train": {"epochs": 2},
}
"""21 samples in batches of 8, 8 and 5, simple enough to follow in float64."""

SMALL = {
    "mode": "pynative",
    "data": {"type": "digits", "batch_size": 256},
    "network": [
        "Flatten",
        {"name": "hidden", "type": "Dense", "out_channels": 16},
        {"name": "act", "type": "Tanh"},
        {"name": "head", "type": "Dense"},
    ],
    "loss": "CrossEntropyLoss",
    "optimizer": {"type": "Momentum", "learning_rate": 0.2},
    "train": {"epochs": 2},
}
"""Six steps an epoch, the last with 157 samples."""

EVERYTHING = {
    "amp": "O2",
    "data": {"type": "digits", "batch_size": 128, "augment": [{"type": "pad_crop", "padding": 1}]},
    "network": [
        "Flatten",
        {"name": "hidden", "type": "Dense", "out_channels": 16},
        {"name": "norm", "type": "BatchNorm1d"},
        "ReLU",
        {"type": "Dropout", "p": 0.1},
        {"name": "head", "type": "Dense"},
    ],
    "loss": "CrossEntropyLoss",
    "optimizer": {
        "type": "Adam",
        "learning_rate": {"type": "cosine", "max_lr": 0.02, "warmup_steps": 3},
        "loss_scale": {"type": "dynamic", "init": 2**21, "window": 4},
    },
    "train": {"epochs": 4, "ema": 0.9, "early_stop": 3, "checkpoint_every": 5},
}
"""Twelve steps an epoch, with every kind of state that a checkpoint has to hold."""


class Listener(Callback):
    def __init__(self):
        self.notes = []

    def noted(self, note):
        self.notes.append(note)


def saved(config, folder):
    path = folder / "experiment.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def command(*arguments):
    return [sys.executable, "-m", "mstrain", *map(str, arguments)]


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command(*arguments), **(pipes | options))


def folder_of(run):
    return Path(run["run_dir"]) if isinstance(run, dict) else run


def weights(run, name="model.safetensors"):
    return load_file(folder_of(run) / name)


def rows(run):
    """The metrics, without their times."""
    lines = (folder_of(run) / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k != "seconds"} for line in lines]


def confusion(run):
    return json.loads((folder_of(run) / "confusion.json").read_text())["counts"]


def step_rows(run):
    return [row for row in rows(run) if "train" not in row]


def epoch_rows(run):
    return [row for row in rows(run) if "train" in row]


def checkpoints(run):
    return sorted((folder_of(run) / "checkpoints").glob("step-*.safetensors"))


def contents(run):
    return {path: path.read_bytes() for path in folder_of(run).rglob("*") if path.is_file()}


def same_bits(first, second):
    return {k: v.tobytes() for k, v in first.items()} == {k: v.tobytes() for k, v in second.items()}


def assert_same_run(first, second):
    """Down to the last bit of the model, the metrics and all the state."""
    assert rows(first) == rows(second)
    assert same_bits(weights(first), weights(second))
    assert same_bits(load_file(checkpoints(first)[-1]), load_file(checkpoints(second)[-1]))


def assert_close(first, second, tolerance=1e-5):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], 0, tolerance, err_msg=name)
