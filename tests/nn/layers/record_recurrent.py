"""Run with MindSpore's own Python, to record its recurrent layers in `recurrent.npz`."""

from pathlib import Path

import numpy as np

FILE = Path(__file__).with_name("recurrent.npz")
LAYERS = {
    "plain": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu", "has_bias": False, "num_layers": 2}),
    "lstm": ("LSTM", {"num_layers": 2, "bidirectional": True}),
    "gru": ("GRU", {"num_layers": 2, "bidirectional": True}),
    "plain cell": ("RNNCell", {}),
    "lstm cell": ("LSTMCell", {}),
    "gru cell": ("GRUCell", {}),
}


def run(ms, name, with_lengths):
    """Return the outputs and then the gradients by name, from mstrain or from MindSpore."""
    kind, options = LAYERS[name]
    layer, rng = getattr(ms.nn, kind)(3, 2, **options), np.random.default_rng(0)

    def drawn(*shape):
        return ms.Tensor(rng.normal(size=shape).astype(np.float32))

    weights = sorted(layer.trainable_params(), key=lambda weight: weight.name)
    for weight in weights:
        weight.set_data(drawn(*weight.shape) * 0.3)  # MindSpore's tanh is 1e-4 off near 5
    depth = options.get("num_layers", 1) * (1 + options.get("bidirectional", 0))
    x, h, c = drawn(5, 4, 3), drawn(depth, 4, 2), drawn(depth, 4, 2)
    x, h, c = (x[0], h[0], c[0]) if "cell" in name else (x, h, c)
    lengths = [ms.Tensor(np.array([5, 1, 3, 4], np.int32))] * with_lengths

    def outputs(x):
        found = layer(x, (h, c) if "lstm" in name else h, *lengths)
        found = found if isinstance(found, tuple) else (found,)
        return tuple(y for each in found for y in (each if isinstance(each, tuple) else (each,)))

    def total(x):
        return sum((y * y).sum() for y in outputs(x))

    of_input, of_weights = ms.grad(total, 0, weights)(x)
    named = {f"output {n}": y for n, y in enumerate(outputs(x))} | {"input": of_input}
    named |= {weight.name: gradient for weight, gradient in zip(weights, of_weights, strict=True)}
    return {f"{name}/{with_lengths}/{key}": value.asnumpy() for key, value in named.items()}


CASES = [(name, flag) for name in LAYERS for flag in (False, True) if not (flag and "cell" in name)]

if __name__ == "__main__":
    import mindspore

    np.savez_compressed(FILE, **{k: v for case in CASES for k, v in run(mindspore, *case).items()})
