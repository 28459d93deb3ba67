"""A comparison checks a cell's own gradient, and blames that cell for a wrong one."""

import json
from pathlib import Path

import pytest

from tests.config.helpers import command, workplace  # noqa: F401
from tests.parity.experiments import DENSE, location_of, verdict_of

PLUGIN = str(Path(__file__).with_name("bprop_cells.py"))
LAYERS = [
    {"type": "Dense", "out_channels": 8},
    {"name": "own", "type": "OwnGradient"},
    {"type": "Dense"},
]
CONFIG = DENSE | {"plugins": [PLUGIN], "network": LAYERS}


@pytest.mark.parametrize(
    ("kind", "level"),
    [("graph-vs-pynative", "O0"), ("graph-vs-reference", "O0"), ("amp-vs-fp32", "O2")],
)
def test_a_right_gradient_passes(kind, level):
    verdict = verdict_of(CONFIG, f"amp.level={level}", kind=kind, steps=2)
    assert verdict.passed, verdict.reason
    assert ("own", "update") in verdict.worst


@pytest.mark.parametrize("kind", ["graph-vs-pynative", "graph-vs-reference"])
def test_a_wrong_gradient_is_located(kind):
    everywhere = f"network.own.everywhere={kind == 'graph-vs-reference'}"
    verdict = verdict_of(CONFIG, "network.own.excess=1.01", everywhere, kind=kind, steps=1)
    assert location_of(verdict) == (1, "gradient", "own")


def test_sharding_keeps_the_gradient():
    pytest.importorskip("mpi4py")
    own = "{type: OwnGradient, excess: 3.0, shard: [[1, 2]]}"
    network = f"network=[{{type: Dense, out_channels: 8}}, {own}, Dense]"
    overrides = f"plugins=[{PLUGIN}]", network, "mode=graph", "parallel.device_num=2"
    result = command("compare", "sharded-vs-single", "base.yaml", *overrides, "--json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["first_divergence"] is None
