"""Small configs with a place for a planted fault."""

from collections import defaultdict
from pathlib import Path

from mstrain.config import load
from mstrain.core import registry
from mstrain.parity.comparison import compare
from mstrain.parity.kinds import KINDS

FAULTS = str(Path(__file__).with_name("faults.py"))
DENSE = {
    "plugins": [FAULTS],
    "data": {"type": "random", "samples": 96, "input_shape": [12], "classes": 4, "batch_size": 16},
    "network": [
        {"name": "first", "type": "Dense", "out_channels": 8},
        {"name": "norm", "type": "BatchNorm1d"},
        {"name": "act", "type": "Tanh"},
        {"name": "odd", "type": "Faulty"},
        {"name": "drop", "type": "Dropout", "p": 0.2},
        {"name": "last", "type": "Dense"},
    ],
    "loss": "CrossEntropyLoss",
    "optimizer": {"type": "Momentum", "learning_rate": 0.1},
    "train": {"steps": 6},
}
RESNET = DENSE | {
    "data": DENSE["data"] | {"input_shape": [3, 8, 8], "batch_size": 4},
    "network": {"type": "FaultyResNet"},
}


def verdict_of(config, *overrides, kind="graph-vs-pynative", **options):
    return compare(KINDS[kind], load(config, overrides), **options)


def location_of(verdict):
    assert not verdict.passed
    divergence = verdict.divergence
    return divergence.step, divergence.phase, divergence.cell


def isolate_registry(monkeypatch):
    """Keep a plugin's types from the tests that walk the registry."""
    copies = {kind: dict(types) for kind, types in registry._types.items()}
    monkeypatch.setattr(registry, "_types", defaultdict(dict, copies))
