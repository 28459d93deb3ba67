"""The configs that come with mstrain show what their first lines say."""

import json

import numpy as np
import pytest

from mstrain import float16, float32
from mstrain.config import load
from mstrain.config.packaged import packaged_configs
from mstrain.train.build.dry_run import summarize_cells
from tests.config.helpers import command, experiment, logged, trained, weights

CONFIGS = packaged_configs()
ON_ONE_DEVICE = [name for name, path in CONFIGS.items() if load(path).parallel is None]
MADE_UP_DATA = [name for name in ON_ONE_DEVICE if load(CONFIGS[name]).data.type == "random"]


@pytest.mark.parametrize("name", MADE_UP_DATA)
def test_both_modes_train_alike(name):
    graph, pynative = (
        trained(f"mode={mode}", config=CONFIGS[name]) for mode in ("graph", "pynative")
    )
    built = experiment(config=CONFIGS[name])
    tolerance = 2e-3 if built.skips_overflows else 1e-5  # two roundings to float16
    assert logged(graph, "loss") == pytest.approx(logged(pynative, "loss"), rel=tolerance)
    first = built.network.trainable_params()[0]
    assert not np.allclose(weights(graph)[first.name], first.asnumpy(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mixed_precision", {"fc": float16}),
        ("loss_in_network", {"fc": float16, "error": float16}),
        ("mixed_cells", {"fc": float16, "relu": float32, "tanh": float16, "3": float32}),
        (
            "several_outputs",
            {"features.relu": float32, "features.tanh": float16, "features.softmax": float16},
        ),
    ],
)
def test_cells_compute_in_their_dtypes(name, expected):
    cells = summarize_cells(experiment(config=CONFIGS[name]))
    assert {each.path: each.outputs[0].dtype for each in cells if each.path in expected} == expected


def test_fused_momentum_updates_the_weight_and_its_velocity_in_one_kernel():
    kernels = json.loads(command("explain", CONFIGS["fused_momentum"], "--json").stdout)["kernels"]
    writers = [set(each["writes"]) for each in kernels if "fc.weight" in " ".join(each["writes"])]
    assert writers == [{"fc.weight", "moments.fc.weight"}]
