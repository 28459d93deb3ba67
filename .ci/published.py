"""Download a real model, and hold its outputs and a short training to known results."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import mstrain
from mstrain.models.published.tokenizer import Tokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "The quick brown fox jumps over 13 lazy dogs, naïvely."
# From transformers 5.27: the ids, and the last hidden state's first feature at some of them.
IDS = [101, 1996, 4248, 2829, 4419, 14523, 2058, 2410, 13971, 6077, 1010, 15743, 2135, 1012, 102]
FIRST_FEATURES = [0.014191, -0.089633, 0.460696, 0.264233, -0.010787]
WORDS = {
    "animal": "cat dog horse sheep goat tiger lion rabbit wolf bear fox deer",
    "vehicle": "car bus truck train tram bicycle van taxi scooter tractor jeep lorry",
}

network = mstrain.models.pretrained(NAME)
assert Tokenizer(network.model).ids([TEXT]) == [IDS]
np.testing.assert_allclose(network(np.array([IDS])).asnumpy()[0, ::3, 0], FIRST_FEATURES, atol=2e-4)

with TemporaryDirectory() as folder:
    rows = [f"I saw a {word},{kind}" for kind, words in WORDS.items() for word in words.split()]
    Path(folder, "topics.csv").write_text("\n".join(["text,topic", *rows]))
    subprocess.run(["mstrain", "init", "text_classifier"], cwd=folder, check=True)
    command = "mstrain run text_classifier.yaml train.epochs=40 --out run --json"
    output = subprocess.run(command.split(), cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(output)["eval"]["accuracy"] == 1
    assert f"revision: {network.model.revision}" in Path(folder, "run/config.yaml").read_text()
    answers = mstrain.load_run(Path(folder, "run")).predict({"text": ["a zebra", "an ambulance"]})
    assert answers.tolist() == ["animal", "vehicle"]
print(f"{NAME} loads, trains and predicts")
