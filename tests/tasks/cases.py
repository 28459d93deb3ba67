"""A small problem for each task, as arrays."""

import numpy as np

BASE = {
    "mode": "pynative",
    "network": "Dense",
    "optimizer": {"type": "Adam", "learning_rate": 0.02},
    "train": {"epochs": 2},
}
NETWORKS = {
    "segmentation": [{"type": "Conv2d", "kernel_size": 1, "has_bias": True}],
    "language_model": [{"type": "Embedding", "vocab_size": 7, "embedding_size": 4}, "Dense"],
    "autoencoder": [{"type": "Dense", "out_channels": 3}, "Dense"],
}
KINDS = "classification", "binary", "multilabel", "regression", *NETWORKS


def problem(kind, samples, seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(samples, 7)).round().astype(np.float32)  # with ties
    noisy = x + generator.normal(size=x.shape)
    if kind == "segmentation":
        x = generator.normal(size=(samples, 3, 4, 5)).astype(np.float32)
        return x, (x + generator.normal(size=x.shape)).argmax(1)
    if kind == "language_model":
        ids = generator.integers(7, size=(samples, 7), dtype=np.int32)
        return ids, (ids + (generator.random(ids.shape) < 0.7)) % 7
    labels = {
        "classification": noisy.argmax(1),
        "binary": (noisy[:, 0] > -1.5).astype(int),
        "multilabel": (noisy[:, :3] > 1).astype(np.float32),
        "regression": (noisy[:, :2] * [1, 10] + 3).astype(np.float32),
        "autoencoder": None,
    }
    return x, labels[kind]


def config_for(kind):
    task = "classification" if kind == "binary" else kind
    return BASE | {"task": task, "network": NETWORKS.get(kind, "Dense")}


def saved_config(kind, folder):
    x, y = problem(kind, 40, seed=0)
    np.savez(folder / "data.npz", x=x, **({} if y is None else {"y": y}))
    data = {"type": "arrays", "path": folder / "data.npz", "batch_size": 16}
    return config_for(kind) | {"data": data}
