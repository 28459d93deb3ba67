"""Every registered layer against its formula: values, two derivatives and half precision."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest

from mstrain import bfloat16, float16, float32, float64, nn
from mstrain.core.registry import registered
from tests import formulas as f
from tests.formula_checks import (
    assert_derivatives_follow,
    assert_float32_close,
    normal,
    randomize,
    tensors,
)

ROWS, SEQUENCE, IMAGE = normal(5, 4), normal(2, 4, 7), normal(2, 4, 5, 6)
TOKENS, VOLUME = normal(2, 3, 4), normal(2, 4, 3, 2, 3)
CUBES = [f.spans(range(-1, size - 1), 3) for size in VOLUME.shape[2:]]


class Case(NamedTuple):
    layer: type
    arguments: dict
    inputs: list
    formula: Any
    """Takes the parameters by name, then the inputs."""

    def build(self, dtype):
        specs = [x.spec for x in tensors(self.inputs)]
        arguments = {
            name: value() if callable(value) else value for name, value in self.arguments.items()
        }
        cell = self.layer(**self.layer.infer_arguments(*specs) | arguments).set_train()
        return cell, randomize(cell, dtype)


def plain(layer, formula, *inputs, **arguments):
    return Case(layer, arguments, inputs or [ROWS * 4], lambda _, *arrays: formula(*arrays))


def learned(layer, formula, *inputs, **arguments):
    return Case(layer, arguments, inputs, formula)


def batch_norm(p, x):
    return f.per_channel(f.standardized(x, (0, *range(2, x.ndim)), 1e-5), p["gamma"], p["beta"])


def conv3d(p, x):
    x = np.pad(x, [(0, 0)] * 2 + [(0, 1)] * 3)
    planes = [sum(f.conv(x[:, :, top + k], p["weight"][:, :, k]) for k in (0, 1)) for top in (0, 2)]
    return np.stack(planes, 2)


def frozen_batch_norm(p, x):
    centred = f.per_channel(x, np.ones(4), -p["moving_mean"])
    return f.per_channel(centred, p["gamma"] / np.sqrt(p["moving_variance"] + 1e-5), p["beta"])


def group_norm(p, x):
    normalized = f.standardized(x.reshape(2, 2, -1), 2, 1e-5).reshape(x.shape)
    return f.per_channel(normalized, p["gamma"], p["beta"])


def slope_of_tanh_layer(p, x):
    weight = p["network.weight"]
    return (1 - np.tanh(x @ weight.T + p["network.bias"]) ** 2) @ weight


CASES = [
    plain(nn.ReLU, lambda x: np.maximum(x, 0)),
    plain(nn.ReLU6, lambda x: np.clip(x, 0, 6), ROWS * 8),
    plain(nn.LeakyReLU, lambda x: np.maximum(x, 0.2 * x)),
    plain(nn.ELU, lambda x: np.where(x > 0, x, 0.5 * np.expm1(x)), alpha=0.5),
    plain(nn.GELU, f.tanh_gelu),
    plain(nn.GELU, f.exact_gelu, approximate=False),
    plain(nn.SiLU, lambda x: x * f.sigmoid(x)),
    plain(nn.Sigmoid, f.sigmoid),
    plain(nn.Tanh, np.tanh),
    plain(nn.Softmax, f.softmax),
    plain(nn.LogSoftmax, lambda x: np.log(f.softmax(x, 0)), axis=0),
    plain(nn.Identity, lambda x: x),
    plain(nn.Dropout, lambda x: x, p=0.0),
    plain(nn.DropPath, lambda x: x, p=0.0),
    plain(
        nn.MaxPool3d, lambda x: f.pooled(x, np.max, *CUBES), VOLUME, kernel_size=3, pad_mode="same"
    ),
    plain(
        nn.AvgPool3d, lambda x: f.pooled(x, np.mean, *CUBES), VOLUME, kernel_size=3, pad_mode="same"
    ),
    learned(nn.BatchNorm3d, batch_norm, VOLUME),
    learned(nn.Conv3d, conv3d, VOLUME, out_channels=2, kernel_size=2, stride=(2, 1, 1), group=2),
    plain(nn.Flatten, lambda x: x.reshape(2, -1), IMAGE),
    plain(nn.Unflatten, lambda x: x.reshape(5, 2, 2), axis=1, unflattened_size=(2, -1)),
    plain(nn.Add, lambda a, b, c: a + b + c, ROWS, normal(4), normal(5, 1)),
    plain(nn.Mul, np.multiply, ROWS, normal(4)),
    plain(nn.Concat, lambda *parts: np.hstack(parts), ROWS, normal(5, 2)),
    plain(
        nn.MaxPool1d,
        lambda x: np.maximum(x[..., :-2], x[..., 2:]),
        SEQUENCE,
        kernel_size=2,
        dilation=2,
    ),
    plain(
        nn.MaxPool2d,
        lambda x: f.pooled(x, np.max, f.spans([-1, 1, 3], 3), f.spans([0, 2, 4], 3)),
        IMAGE - 4,
        kernel_size=3,
        stride=2,
        pad_mode="same",
    ),
    plain(
        nn.AvgPool1d,
        lambda x: f.pooled(x, np.sum, f.spans([-1, 1, 3, 5], 3)) / 3,
        SEQUENCE,
        kernel_size=3,
        stride=2,
        pad_mode="pad",
        padding=1,
    ),
    plain(
        nn.AvgPool2d,
        lambda x: f.pooled(x, np.mean, f.spans([0, 2, 4], 2), f.spans([0, 2, 4], 3)),
        IMAGE,
        kernel_size=(2, 3),
        stride=2,
        ceil_mode=True,
    ),
    plain(nn.Upsample, lambda x: x.repeat(2, 2).repeat(3, 3), IMAGE, scale_factor=(2, 3)),
    plain(
        nn.Upsample,
        lambda x: np.apply_along_axis(lambda y: np.interp(np.arange(5) * 1.5, range(7), y), 2, x),
        SEQUENCE,
        size=5,
        mode="linear",
        align_corners=True,
    ),
    plain(nn.AdaptiveAvgPool2d, lambda x: x.mean((2, 3), keepdims=True), IMAGE),
    plain(
        nn.AdaptiveAvgPool2d,
        lambda x: f.pooled(x, np.mean, [(0, 3), (2, 5)], f.spans([0, 2, 4], 2)),
        IMAGE,
        output_size=(2, 3),
    ),
    learned(
        nn.Dense,
        lambda p, x: np.tanh(x @ p["weight"].T + p["bias"]),
        SEQUENCE,
        out_channels=3,
        activation="tanh",
    ),
    learned(
        nn.Conv1d,
        lambda p, x: f.conv(x[:, :, None], p["weight"], padding=((0, 0), (1, 2)))[:, :, 0],
        SEQUENCE,
        out_channels=3,
        kernel_size=4,
    ),
    learned(
        nn.Conv2d,
        lambda p, x: f.conv(x, p["weight"], (2, 2), ((1, 1), (0, 1))) + p["bias"][:, None, None],
        IMAGE,
        out_channels=3,
        kernel_size=3,
        stride=2,
        has_bias=True,
    ),
    learned(
        nn.Conv2d,
        lambda p, x: f.conv(x, p["weight"], (1, 2), ((1, 0), (2, 1)), (2, 1)),
        IMAGE,
        out_channels=6,
        kernel_size=(2, 3),
        stride=(1, 2),
        pad_mode="pad",
        padding=(1, 0, 2, 1),
        dilation=(2, 1),
        group=2,
    ),
    learned(
        nn.Conv2dTranspose,
        lambda p, x: f.transposed_conv(x, p["weight"], 2, first=1, size=(10, 12)),
        IMAGE / 2,
        out_channels=2,
        kernel_size=3,
        stride=2,
        pad_mode="pad",
        padding=1,
        output_padding=1,
    ),
    learned(nn.BatchNorm1d, batch_norm, ROWS),
    learned(nn.BatchNorm2d, batch_norm, IMAGE),
    learned(nn.BatchNorm1d, frozen_batch_norm, SEQUENCE, use_batch_statistics=False),
    learned(nn.GroupNorm, group_norm, IMAGE, num_groups=2),
    learned(nn.LayerNorm, lambda p, x: f.standardized(x, 2, 1e-7) * p["gamma"] + p["beta"], TOKENS),
    learned(
        nn.LayerNorm,
        lambda p, x: f.standardized(x, (1, 2), 1e-7) * p["gamma"] + p["beta"],
        TOKENS,
        normalized_shape=(3, 4),
    ),
    learned(
        nn.Embedding,
        lambda p, ids: p["embedding_table"][ids],
        np.array([[4, 0, 4], [1, 1, 2]], np.uint8),
        vocab_size=5,
        embedding_size=3,
    ),
    learned(nn.PositionEmbedding, lambda p, x: x + p["embedding_table"][:3], TOKENS, max_length=5),
    learned(
        nn.MultiheadAttention,
        lambda p, x: f.attention(x, x, x, p, heads=2, added=f.future(3))[0],
        TOKENS,
        num_heads=2,
        causal=True,
    ),
    learned(nn.RNN, partial(f.recurrent, f.rnn_step), TOKENS, hidden_size=3),
    learned(nn.LSTM, partial(f.recurrent, f.lstm_step), TOKENS, hidden_size=3),
    learned(nn.GRU, partial(f.recurrent, f.gru_step), TOKENS, hidden_size=3),
    learned(
        nn.InputGradient,
        slope_of_tanh_layer,
        ROWS,
        network=lambda: nn.Dense(4, 3, activation="tanh"),
    ),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.layer.__name__)


def test_every_registered_layer_has_a_case():
    ours = {
        layer
        for layer in registered("cell").values()
        if layer.__module__.startswith("mstrain.nn.layers")
    }
    assert {case.layer for case in CASES} == ours
    assert {layer.__name__ for layer in ours} <= set(nn.__all__)


@every_case
def test_values(case, mode):
    cell, parameters = case.build(float32)
    assert_float32_close(cell(*tensors(case.inputs)), case.formula(parameters, *case.inputs))


@every_case
def test_first_and_second_derivatives(case, mode):
    cell, parameters = case.build(float64)
    trained = {path: each for path, each in cell.parameters_and_names() if each.requires_grad}
    inputs = len(case.inputs)

    def formula(*arrays):
        moved = dict(zip(trained, arrays[inputs:], strict=True))
        return case.formula(parameters | moved, *arrays[:inputs])

    assert_derivatives_follow(cell, formula, case.inputs, list(trained.values()))


@every_case
@pytest.mark.parametrize(("dtype", "unit"), [(float16, 2**-10), (bfloat16, 2**-7)])
def test_half_precision_keeps_its_dtype_and_loses_only_its_last_digits(case, dtype, unit):
    cell, parameters = case.build(float32)
    inputs = tensors(case.inputs, dtype)
    rounded = [
        x.asnumpy().astype(array.dtype) for x, array in zip(inputs, case.inputs, strict=True)
    ]
    found, expected = cell.to_float(dtype)(*inputs), case.formula(parameters, *rounded)
    assert found.dtype == dtype
    error = np.abs(found.asnumpy().astype(float) - expected).max()
    assert error <= (4 if parameters else 1) * unit * np.abs(expected).max()
    assert all(parameter.dtype == float32 for parameter in cell.get_parameters())
