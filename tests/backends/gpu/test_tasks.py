"""Every task trains and scores on the GPU as it does on the CPU, with kernels that NVRTC takes."""

import numpy as np
import pytest

import mstrain
from mstrain.backends.gpu import open_device
from mstrain.backends.gpu.libraries import nvrtc
from tests.backends.gpu.emulation.kernels import joined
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


@pytest.mark.parametrize("device", ["emulated", pytest.param("hardware", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("task", TASKS)
def test_a_task_follows_the_cpu(task, device, request, tmp_path):
    request.getfixturevalue(device)
    network, *data = TASKS[task]
    config = {"task": task, "network": network, "data": {"batch_size": 8}, "train": {"steps": 3}}
    config["optimizer"] = {"type": "SGD", "learning_rate": 0.1}
    on_gpu, on_cpu = (
        mstrain.run(config, f"device={name}", data=tuple(data), out=tmp_path / name)["eval"]
        for name in ("gpu", "cpu")
    )
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=1e-4)
    sources = [source.text for source in open_device()._functions]
    assert nvrtc.compiled(joined(sources), "compute_80").count(b".entry") == len(sources) > 0
