"""Every built-in type can be written in YAML, and the JSON Schema agrees with the reader."""

import inspect

import numpy as np
import pytest
import yaml
from jsonschema import Draft202012Validator

from mstrain.config import load
from mstrain.config.catalogue import json_schema
from mstrain.config.initializers import InitializerSpec
from mstrain.config.network import CellSpec, LossSpec
from mstrain.config.optimization import OptimizerSpec
from mstrain.config.packaged import packaged_files
from mstrain.config.parsing import parse_file
from mstrain.core.registry import registered
from tests.config.helpers import BASE, experiment, extended, logged, refusal, trained

ROWS, STEPS, IMAGES = "input_shape: [6]", "input_shape: [4, 6]", "input_shape: [2, 8, 8]"
TOKENS = "input_shape: [5], classes: null, vocabulary: 3"
VOLUMES = "input_shape: [2, 3, 4, 4]"
BRANCHES = ROWS, "inputs: [input, input]"
NEEDS = {
    "Add": BRANCHES,
    "BatchNorm1d": (ROWS, ""),
    "Concat": BRANCHES,
    "Conv1d": (STEPS, "out_channels: 2, kernel_size: 3"),
    "Conv2d": (IMAGES, "out_channels: 2, kernel_size: [3, 1]"),
    "Conv2dTranspose": (IMAGES, "out_channels: 2, kernel_size: 3, stride: 2"),
    "Conv3d": (VOLUMES, "out_channels: 2, kernel_size: [3, 1, 2]"),
    **dict.fromkeys(["AvgPool3d", "BatchNorm3d", "MaxPool3d"], (VOLUMES, "")),
    "Dense": (ROWS, "out_channels: 2"),
    "Embedding": (TOKENS, "vocab_size: 3, embedding_size: 4"),
    "GroupNorm": (IMAGES, "num_groups: 2"),
    "InputGradient": (IMAGES, "network: Tanh"),
    "Mul": BRANCHES,
    "MultiheadAttention": (STEPS, "num_heads: 2"),
    "Unflatten": (ROWS, "axis: 1, unflattened_size: [2, -1]"),
    "Upsample": (IMAGES, "scale_factor: 2.0"),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], (STEPS, "hidden_size: 3, output: last")),
    "gpt": (TOKENS, "depth: 1, embed_dim: 8"),
    **dict.fromkeys(["AvgPool1d", "MaxPool1d", "PositionEmbedding"], (STEPS, "")),
}
"""The data and the keys of the cells that are not content with images and their defaults."""
OWN_DATA = "forecast", "pretrained", "tabular"


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json_schema())


@pytest.mark.parametrize("name", [name for name in registered("cell") if name not in OWN_DATA])
def test_every_cell_and_model_builds(name, validator):
    data, keys = NEEDS.get(name, (IMAGES, ""))
    head = "Dense" if data == TOKENS else "Flatten, Dense"
    config = extended(f"data: {{{data}}}\nnetwork: [{{type: {name.upper()}, {keys}}}, {head}]")
    built = experiment(config=config)
    assert type(built.network.cells()[0]) is registered("cell")[name]
    assert built.model.outputs[0].shape[-1] == 3
    validator.validate(yaml.safe_load(config.read_text()))
    validator.validate(built.config.written())


@pytest.mark.parametrize(
    "override",
    [
        *(f"loss={name}" for name in LossSpec.types()),
        *(f"optimizer={{type: {name}, momentum: null}}" for name in OptimizerSpec.types()),
        *(f"network.2.weight_init={{type: {name}}}" for name in InitializerSpec.types()),
    ],
)
def test_every_loss_optimizer_and_initializer_learns(override):
    losses = logged(trained(override, "data.batch_size=8", "optimizer.learning_rate=0.01"), "loss")
    assert np.isfinite(losses).all()
    assert losses[1] < losses[0]


@pytest.mark.parametrize("spec", [CellSpec, OptimizerSpec])
def test_every_argument_is_a_key(spec):
    for name, factory in spec.types().items():
        arguments = set(inspect.signature(factory.__init__).parameters)
        assert arguments - {"self", "params", "auto_prefix"} <= set(spec.all_keys(factory)), name


def test_the_schema_accepts_the_packaged_configs():
    assert len(packaged_files()) > 10
    for path in packaged_files().values():
        load(path)  # registers its plugins' types
        Draft202012Validator(json_schema()).validate(parse_file(path).plain())


def test_the_schema_is_well_formed():
    schema = json_schema()
    cases = schema["$defs"]["cell"]["anyOf"][1]
    cases["allOf"] = cases["allOf"][:8]  # one function makes them all, and the check is slow
    Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize(
    "change",
    [
        "sed: 1",
        "seed: -1",
        "mode: eager",
        "amp: 02",
        "amp: {level: O2, dtype: float32}",
        "data: {type: digits, samples: 3}",
        "data: {type: random, input_shape: [0]}",
        "network: []",
        "network: [Dens]",
        "network: [{out_channels: 3}]",
        "network: [{type: dense, out_chanels: 3}]",
        "network: [[{type: Dense, out_channels: wide}]]",
        "network: {type: Dense, weight_init: {type: normal, std: 1}}",
        "network: {type: Sequential, repeat: 0, layers: [Dense]}",
        "network: {type: InputGradient, network: [Tan]}",
        "loss: Dense",
        "optimizer: {momentun: 1}",
        "optimizer: {type: Adam, momentum: 1}",
        "optimizer: {learning_rate: {type: cosine, max_lr: 1, power: 2}}",
        "optimizer: {loss_scale: 0}",
        "optimizer: {groups: [{lr: 1}]}",
        "train: {steps: 1.5}",
    ],
)
def test_the_schema_and_the_reader_reject_the_same_mistakes(change, validator):
    assert validator.is_valid(yaml.safe_load(BASE))
    assert not validator.is_valid(yaml.safe_load(change))
    assert refusal(config=extended(change)).startswith("child.yaml:2: ")
