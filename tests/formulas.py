"""The layers' definitions in NumPy, as plain loops and textbook formulas."""

import math
from itertools import product

import numpy as np

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def exact_gelu(x):
    return x / 2 * (1 + erf(x / np.sqrt(2)))


def standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def per_channel(x, scale, shift):
    return (x.T * scale[:, None] + shift[:, None]).T


def conv(x, weight, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    x = np.pad(x, ((0, 0), (0, 0), *padding))
    reach = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    tops, lefts = (range(0, x.shape[2 + k] - reach[k] + 1, stride[k]) for k in (0, 1))
    groups = x.shape[1] // weight.shape[1]
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    y = np.zeros((len(x), len(weight), len(tops), len(lefts)))
    for (i, top), (j, left) in product(enumerate(tops), enumerate(lefts)):
        patch = x[:, :, top : top + reach[0] : dilation[0], left : left + reach[1] : dilation[1]]
        patch = patch.reshape(len(x), groups, *weight.shape[1:])
        y[:, :, i, j] = np.einsum("ngcrs,gocrs->ngo", patch, filters).reshape(len(x), -1)
    return y


def transposed_conv(x, weight, stride, first, size):
    """Each pixel stamps the kernel on a canvas, of which `size` pixels from `first` are kept."""
    rows, columns = weight.shape[2:]
    canvas = np.zeros((len(x), weight.shape[1], 32, 32))
    for i, j in np.ndindex(x.shape[2:]):
        stamp = np.einsum("nc,cors->nors", x[:, :, i, j], weight)
        canvas[:, :, i * stride : i * stride + rows, j * stride : j * stride + columns] += stamp
    return canvas[:, :, first : first + size[0], first : first + size[1]]


def pooled(x, combine, *spans):
    """`spans` lists each window's (start, stop) for each spatial axis. Windows end at the edges."""
    y = np.zeros((*x.shape[:2], *map(len, spans)))
    for place in np.ndindex(y.shape[2:]):
        window = [slice(max(s[i][0], 0), s[i][1]) for s, i in zip(spans, place, strict=True)]
        y[..., *place] = combine(x[..., *window], axis=tuple(range(2, x.ndim)))
    return y


def spans(starts, size):
    return [(start, start + size) for start in starts]


def attention(query, key, value, parameters, heads, added=0.0):
    """For (batch, time, features). Returns the result and the weights of each head."""
    matrices, biases = (np.split(parameters[f"in_proj_{part}"], 3) for part in ("weight", "bias"))
    q, k, v = (
        np.stack(np.split(x @ matrix.T + bias, heads, axis=-1), axis=1)
        for x, matrix, bias in zip((query, key, value), matrices, biases, strict=True)
    )
    weights = softmax(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1]) + added)
    mixed = np.concatenate(list((weights @ v).swapaxes(0, 1)), axis=-1)
    return mixed @ parameters["out_proj.weight"].T + parameters["out_proj.bias"], weights


def future(length):
    return np.triu(np.full((length, length), -np.inf), 1)


def _logistic(x):
    return 1 / (1 + np.exp(-x))


def rnn_step(given, own, h, c):
    return np.tanh(given + own), c


def lstm_step(given, own, h, c):
    i, f, g, o = np.split(given + own, 4, -1)
    c = _logistic(f) * c + _logistic(i) * np.tanh(g)
    return _logistic(o) * np.tanh(c), c


def gru_step(given, own, h, c):
    r, z, _ = np.split(_logistic(given + own), 3, -1)
    n = np.tanh(np.split(given, 3, -1)[2] + r * np.split(own, 3, -1)[2])
    return (1 - z) * n + z * h, c


def recurrent(step, p, x):
    """One layer in one direction, on (batch, steps, features)."""
    h = c = np.zeros((len(x), p["weight_hh_l0"].shape[1]))
    outputs = []
    for row in x.swapaxes(0, 1):
        given = row @ p["weight_ih_l0"].T + p["bias_ih_l0"]
        h, c = step(given, h @ p["weight_hh_l0"].T + p["bias_hh_l0"], h, c)
        outputs.append(h)
    return np.stack(outputs, 1)
