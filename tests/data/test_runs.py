"""Each kind of file, from a config to a network that has learnt from it."""

import numpy as np
import pytest
from PIL import Image

import mstrain
import mstrain.data
from mstrain.core import registry
from mstrain.errors import UsageError

PLUGIN = """
import numpy as np
import mstrain
from mstrain.data import Dataset, Source, Split, Transform

@mstrain.register("lamps")
class Lamps(Source):
    def __init__(self, samples: int):
        self.samples = samples

    def load(self, seed):
        lit = np.random.default_rng(seed).integers(2, size=self.samples)
        split = Split(lit.reshape(-1, 1, 1, 1) - 0.5, lit)
        return Dataset(split, split, class_names=("off", "on"))

@mstrain.register("negate")
class Negate(Transform):
    draws = 0

    def apply(self, images, draws):
        return -images
"""


def trained(tmp_path, data, network=("Flatten", "Dense"), loss="CrossEntropyLoss", **more):
    config = {
        "mode": "pynative",
        "data": data,
        "network": list(network),
        "loss": loss,
        "optimizer": {"type": "Momentum", "learning_rate": 0.1, "momentum": 0.5},
        "train": {"steps": 40},
    }
    return mstrain.run(config | more, out=tmp_path / "run")["eval"]


def test_a_regression_is_reported_in_the_labels_units(tmp_path):
    x, noise = np.random.default_rng(0).normal([[500], [0]], [[40], [100]], size=(2, 1000))
    rows = (f"{a};{90 * a + b}\n".replace(".", ",") for a, b in zip(x, noise, strict=True))
    (tmp_path / "t.csv").write_text("Area;Price\n" + "".join(rows))
    data = {"type": "csv", "path": tmp_path / "t.csv", "label": "price", "batch_size": 400}
    result = trained(tmp_path, data, loss="MSELoss")
    assert (result["samples"], 85 < result["rmse"] < 115) == (200, True)


def test_photos_are_learnt_through_every_augmentation(tmp_path):
    for colour in "red", "green", "blue":
        (tmp_path / "photos" / colour).mkdir(parents=True)
        for index in range(10):
            Image.new("RGB", (20 + index, 20), colour).save(
                tmp_path / f"photos/{colour}/{index}.jpg"
            )
    augment = ["random_resized_crop", {"type": "pad_crop", "padding": 1}, "flip", "erasing"]
    augment += ["mixup", "cutmix", "normalize"]
    data = {"type": "image_folder", "path": tmp_path / "photos", "size": 6, "augment": augment}
    assert trained(tmp_path, data)["accuracy"] == 1


@pytest.mark.parametrize("context", [7, 4])
def test_a_text_is_learnt(tmp_path, context):
    (tmp_path / "t.txt").write_text("abcd" * 200)
    data = {"type": "text", "path": tmp_path / "t.txt", "context": context}
    network = [{"type": "Embedding", "embedding_size": 8}, "Dense"]
    with pytest.raises(UsageError, match="4 different characters or ids; set `vocab_size` to 4"):
        trained(tmp_path, data, [network[0] | {"vocab_size": 3}, "Dense"])
    assert trained(tmp_path, data, network)["accuracy"] == 1


def test_a_text_with_as_many_characters_as_its_context_has_classes_under_any_loss(tmp_path):
    (tmp_path / "t.txt").write_text("abcd" * 200)
    data = {"type": "text", "path": tmp_path / "t.txt", "context": 4}
    network = [{"type": "Embedding", "embedding_size": 8}, "Dense"]
    assert (
        trained(tmp_path, data, network, "BCEWithLogitsLoss", train={"steps": 200})["accuracy"] == 1
    )


def test_a_plugins_augmentation_applies_in_training_alone(tmp_path, monkeypatch):
    for kind in "source", "augmentation":
        monkeypatch.setitem(registry._types, kind, dict(registry._types[kind]))
    (tmp_path / "lamps.py").write_text(PLUGIN)
    data = {"type": "lamps", "samples": 64, "augment": ["negate"]}
    assert trained(tmp_path, data, plugins=[str(tmp_path / "lamps.py")])["accuracy"] == 0
