"""Every task trains and scores on the GPU as it does on the CPU, with kernels that NVRTC takes."""

import numpy as np
import pandas as pd
import pytest

import mstrain
from tests.backends.gpu.checks import assert_nvrtc_takes_what_ran
from tests.compiling import normal

ROWS, IMAGES, SEQUENCES = normal(40, 6), normal(20, 1, 4, 4), normal(40, 5, 3)
TOKENS = np.random.default_rng(0).integers(7, size=(40, 7))
MLP = {"type": "mlp", "hidden": [8]}
GPT = {"type": "gpt", "embed_dim": 8, "depth": 1, "num_heads": 1}
LSTM = [{"type": "LSTM", "hidden_size": 4, "batch_first": True}, "Flatten"]
TASKS = {
    "classification": (
        [*LSTM, {"type": "Dense", "out_channels": 2}],
        SEQUENCES,
        (SEQUENCES[:, 0, 0] > 0).astype(int),
    ),
    "regression": (MLP, ROWS, ROWS.sum(1)),
    "multilabel": (MLP, ROWS, (ROWS[:, :3] > 0).astype(np.float32)),
    "segmentation": ({"type": "unet", "width": 2, "depth": 1}, IMAGES, (IMAGES[:, 0] > 0) * 1),
    "language_model": (GPT, TOKENS[:, :-1], TOKENS[:, 1:]),
}
SOURCES = {
    "tabular": ({"type": "tabular", "members": 2, "hidden": [8], "bins": 4}, {"type": "csv"}),
    "forecast": (
        "forecast",
        {"type": "series", "time": "day", "known": ["price"], "history": 8, "horizon": 3},
    ),
}

devices = pytest.mark.parametrize(
    "device", ["emulated", pytest.param("hardware", marks=pytest.mark.gpu)]
)


def assert_follows_the_cpu(task, network, source, folder, data=None):
    config = {"task": task, "network": network, "data": {"batch_size": 8, **source}}
    config |= {"optimizer": {"type": "SGD", "learning_rate": 0.1}, "train": {"steps": 3}}
    on_gpu, on_cpu = (
        mstrain.run(config, f"device={name}", data=data, out=folder / name)["eval"]
        for name in ("gpu", "cpu")
    )
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=1e-4)
    assert_nvrtc_takes_what_ran()


@devices
@pytest.mark.parametrize("task", TASKS)
def test_a_task_follows_the_cpu(task, device, request, tmp_path):
    request.getfixturevalue(device)
    network, *data = TASKS[task]
    assert_follows_the_cpu(task, network, {}, tmp_path, tuple(data))


@devices
@pytest.mark.parametrize("name", SOURCES)
def test_a_network_for_tables_follows_the_cpu(name, device, request, tmp_path):
    request.getfixturevalue(device)
    price, noise = normal(2, 60)
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=60), "price": price})
    if name == "tabular":
        table = table.assign(
            town=["Ayr", "Bath", "Cork"] * 20, age=np.where(noise > 1, np.nan, noise)
        )
    table.assign(sold=price + noise).to_csv(tmp_path / "sales.csv", index=False)
    network, source = SOURCES[name]
    source = source | {"path": str(tmp_path / "sales.csv"), "label": "sold"}
    assert_follows_the_cpu("regression", network, source, tmp_path)
