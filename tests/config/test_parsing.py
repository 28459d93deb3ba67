"""Files as people write them."""

from pathlib import Path

import numpy as np
import pytest
import yaml

import mstrain
from mstrain.config import load
from tests.config.helpers import BASE, extended, refusal, resolved, write

SAVED = {
    "byte-order mark": BASE.encode("utf-8-sig"),
    "UTF-16": BASE.encode("utf-16"),
    "CRLF": BASE.replace("\n", "\r\n").encode(),
    "CR": BASE.replace("\n", "\r").encode(),
    "no last newline": BASE.rstrip().encode(),
    "trailing spaces and empty lines": BASE.replace("\n", "  \n\n").encode(),
    "document markers": f"# é\n---\n{BASE}---\n".encode(),
    "tabs after colons": BASE.replace(": ", ":\t").encode(),
    "lower case": BASE.lower().encode(),
    "upper case": BASE.upper().replace("FC", "fc").encode(),
    "quoted numbers": BASE.replace("0.1", "'0.1'").replace("s: 5", 's: "5"').encode(),
    "JSON": yaml.dump(yaml.safe_load(BASE), default_flow_style=True, default_style=None).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_way_of_saving_changes_nothing(way):
    Path("saved.yaml").write_bytes(SAVED[way])
    assert resolved(config="saved.yaml") == resolved()


@pytest.mark.parametrize(
    ("typed", "value"),
    [("1e-8", 1e-8), ("1E-08", 1e-8), (".5", 0.5), ("5.", 5), ("+1_000.5", 1000.5), ("010", 10)],
)
def test_numbers(typed, value):
    config = load(extended(f"optimizer: {{weight_decay: {typed}}}"))
    assert config.optimizer.arguments["weight_decay"] == value


@pytest.mark.parametrize(("typed", "value"), [("1_000", 1000), ("010", 10), ("1e3", 1000)])
def test_whole_numbers(typed, value):
    steps = load(extended(f"train: {{steps: {typed}}}")).train.steps
    assert (steps, type(steps)) == (value, int)


@pytest.mark.parametrize(
    ("typed", "value"), [("no", False), ("Off", False), ("FALSE", False), ("yes", True)]
)
def test_flags(typed, value):
    assert resolved(f"network.fc.has_bias={typed}")["network"][0]["has_bias"] is value


@pytest.mark.parametrize("name", ["no", "010", "1e3", "true", "größe"])
def test_a_name_stays_as_typed(name):
    assert resolved(f"network.fc.name={name}")["network"][0]["name"] == name
    assert resolved("optimizer.type=LARS", f"optimizer.exclude=[{name}]")["optimizer"][
        "exclude"
    ] == [name]


def test_types_and_choices_ignore_case():
    config = resolved(
        "amp={level: o2, dtype: BFloat16}",
        "mode=GRAPH",
        "device=CPU",
        "optimizer.loss_scale=Dynamic",
        "network.fc={weight_init: HeNormal, activation: ReLU, to_float: Float32}",
    )
    assert config["amp"] == {"level": "O2", "dtype": "bfloat16"}
    assert (config["mode"], config["device"]) == ("graph", "cpu")
    assert config["optimizer"]["loss_scale"]["type"] == "dynamic"
    choices = {"weight_init": "he_normal", "activation": "relu", "to_float": "float32"}
    assert config["network"][0].items() >= choices.items()


def test_anchors_and_merge_keys():
    config = extended("""
        network:
          - &wide {type: Dense, out_channels: 7, has_bias: false}
          - *wide
          - {out_channels: 2, <<: *wide}
          - <<: [{out_channels: 3}, *wide]
    """)
    cells = resolved(config=config)["network"]
    assert [cell["out_channels"] for cell in cells] == [7, 7, 2, 3]
    assert not any(cell["has_bias"] for cell in cells)
    changed = resolved("network.0.out_channels=1", config=config)["network"]
    assert [cell["out_channels"] for cell in changed] == [1, 7, 2, 3]


def test_a_tilde_alone_is_null():
    assert resolved(config=extended("optimizer: {momentum: ~}"))["optimizer"]["momentum"] == 0.9


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "bad.yaml:1: the config is empty"),
        (b"# only a comment\n", "the config is empty"),
        (b"- a\n- b\n", "bad.yaml:1: expected a mapping with `data`"),
        (b"train:\n\tsteps: 1\n", "bad.yaml:2: this line is indented with a tab"),
        ("train:\n\xa0\xa0steps: 1\n".encode(), "bad.yaml:2: this line has a no-break space"),
        ("seed: 1\nmode:\xa0graph\namp: O2\n".encode(), "bad.yaml:2: .* no-break space"),
        ("seed:\xa01\nmode: graph\n".encode(), "bad.yaml:1: .* no-break space"),
        (b"```yaml\nseed: 1\n```\n", "bad.yaml:1: this line is a Markdown fence"),
        ("seed: 1\n# café\n".encode("latin-1"), "bad.yaml:2: .* save the file as UTF-8"),
        (b"seed: 1\nmode: graph\nSeed: 2\n", "bad.yaml:3: `Seed` is already set at bad.yaml:1"),
        (b"seed: 1\n---\nseed: 2\n", "bad.yaml:3: a second document"),
        (b"seed: 1\ntrain: {steps: 1\nmode: graph\n", "bad.yaml:3: not valid YAML: .* line 2"),
        (b"a: [*bias]\n", "bad.yaml:1: .* put quotes around text that starts with `\\*`"),
        (b"a: [*.bias]\n", "bad.yaml:1: .* put quotes around text that starts with `\\*`"),
        (b"a: &a [*a]\n", "bad.yaml:1: no finished anchor is called `a`"),
        (b"a: {<<: 3}\n", "bad.yaml:1: `<<` merges mappings"),
        (b"seed: !!int 1\n", "bad.yaml:1: YAML tags are not allowed"),
        (b'extends: "a\\0b"\n', "bad.yaml:1: `extends` must be one file"),
    ],
)
def test_a_broken_file_names_its_line_and_cause(content, message):
    Path("bad.yaml").write_bytes(content)
    with pytest.raises(mstrain.errors.UsageError, match=message):
        load("bad.yaml")


def test_a_tag_runs_nothing():
    tag = "!!python/object/apply:os.mkdir [made]"
    assert "tags are not allowed" in refusal(config=extended(f"seed: {tag}"))
    assert "tags are not allowed" in refusal(f"seed={tag}")
    assert not Path("made").exists()


def test_a_python_mapping_is_a_config_too():
    config = {
        "extends": write("other.yaml", BASE),
        "seed": np.int64(3),
        "network": ({"type": "Dense", "to_float": mstrain.float16},),
        "optimizer": {"learning_rate": np.array([0.5, 0.25])},
    }
    assert resolved(config=config) == resolved(
        "seed=3", "network=[{type: Dense, to_float: float16}]", "optimizer.learning_rate=[.5, .25]"
    )
