"""Configs and data for training the tiny models."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.published import tiny

COLOURS = "red", "green", "blue"


def model(name, **changes):
    folder = Path(name)
    return str(folder if folder.exists() else tiny.write_model(folder, name, **changes))


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in records))
    return str(path)


def labelled_texts(count=90):
    """Each text is mostly one letter, which gives its class away. Lengths vary from 2 to 40."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        label, length = COLOURS[number % 3], int(rng.integers(2, 41))
        letters = rng.choice([label[0], "x", "y"], length, p=[0.8, 0.1, 0.1])
        rows.append({"text": "".join(letters) + str(number), "label": label, "size": 50.0 + length})
    return rows


def chats(count=40):
    def chat(n):
        turns = ("user", f"say {n}"), ("assistant", "ok" + "!" * (n % 3))
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    return [chat(number) for number in range(count)]


def write_photos(folder="photos", count=8):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(COLOURS):
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 100, (20, 24 + number, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.png"))
    return folder


def config(name, task, data, rate=0.01, **train):
    return {
        "task": task,
        "data": {"batch_size": 8, **data},
        "network": {"type": "pretrained", "name": model(name)},
        "optimizer": {"type": "AdamW", "learning_rate": rate},
        "train": train,
    }


def text_classifier(name="BertModel", **train):
    path = write_lines("texts.jsonl", labelled_texts())
    data = {"type": "jsonl", "path": path, "label": "label", "ignore": "size"}
    return config(name, "classification", data, **train)


def chat_model(name="LlamaForCausalLM", **train):
    data = {"type": "jsonl", "path": write_lines("chats.jsonl", chats()), "batch_size": 4}
    return config(name, "language_model", data, **train)


def image_classifier(name="ViTForImageClassification", **train):
    folder = "photos" if Path("photos").exists() else write_photos()
    return config(name, "classification", {"type": "image_folder", "path": folder}, **train)
