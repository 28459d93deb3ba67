"""Saving, resuming, averaging and keeping the best epoch add little to a step's memory."""

import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

from mstrain.core.dtypes import SUPPORTED
from mstrain.runs import array_file
from mstrain.train.callbacks import Callback

WIDE = {
    "data": {"type": "digits", "batch_size": 64},
    "network": ["Flatten", *[{"type": "Dense", "out_channels": 512}] * 9, "Dense"],
    "loss": "CrossEntropyLoss",
    "optimizer": {"type": "Adam", "learning_rate": 1e-4},
    "train": {"ema": 0.9, "early_stop": 5, "checkpoint_every": 1},
}
MODEL_BYTES = 8 * 512 * 512 * 4


def test_a_run_holds_no_second_copy_of_its_model(train, tmp_path, monkeypatch):
    monkeypatch.setattr(array_file, "SNAPSHOT_BYTES", 1000)
    train(WIDE, "train.steps=1")  # so that compiling is not measured
    stepping = []

    class Gauge(Callback):
        def progressed(self, status):
            stepping.append(tracemalloc.get_traced_memory()[0])

    for steps in 2, 4:
        tracemalloc.start()
        try:
            train(WIDE, f"train.steps={steps}", out=tmp_path / "run", resume=True, callback=Gauge())
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak - min(stepping) < 0.75 * MODEL_BYTES


@pytest.mark.parametrize("dtype", sorted(SUPPORTED, key=str))
def test_the_library_reads_what_is_written_in_pieces(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(array_file, "PIECE_BYTES", 8)
    values = np.arange(60).reshape(3, 4, 5).astype(dtype)
    arrays = {
        "odd": np.uint8([1]),
        "turned": values.T,
        "one": values[1, 1, 1, ...],
        "no": values[:0],
    }
    with (path := tmp_path / "a.safetensors").open("wb") as file:
        array_file.write_arrays(file, arrays, {"key": "é"})
    stored, metadata = array_file.open_arrays(path)
    assert metadata == {"key": "é"}
    for name, read in load_file(path).items():
        np.testing.assert_array_equal(read, arrays[name], strict=True)
        assert b"".join(array_file.pieces(stored[name])) == arrays[name].tobytes()
