"""A mistake exits with 2 before training, and names the file, the line and the fix."""

import json
from pathlib import Path

import pytest

from mstrain.train.build.memory_check import SAVING_BYTES
from tests.config.helpers import BASE, command, refusal, write

USUAL = {
    "a misspelt key": ("momentum:", "momentun:", 11, "did you mean `momentum`?"),
    "a wrong type": ("0.8", "high", 11, "`momentum` must be a number, not 'high'"),
    "a size that does not fit": (
        "- Dense",
        "- {type: Dense, in_channels: 4}",
        6,
        "cannot take (4, 5): `in_channels` is 4; set it to 5, or leave it out",
    ),
    "branches that do not fit": (
        "- ReLU",
        "- {type: Add, inputs: [input, fc]}",
        5,
        "(4, 6) and (4, 5) do not broadcast together; change it, or the cells that feed it",
    ),
    "a label outside the classes": (
        "- Dense",
        "- {type: Dense, out_channels: 2}",
        6,
        "the label 2 is outside the 2 classes",
    ),
    "missing data": (BASE.splitlines()[1], "data: {type: mnist, path: absent}", 2, "absent"),
    "a missing base": ("mode: pynative", "extends: bse.yaml", 1, "did you mean base.yaml?"),
    "a missing plugin": ("mode: pynative", "plugins: [mine.py]", 1, "correct the path"),
}


@pytest.mark.parametrize("name", ["check", "explain", "run"])
@pytest.mark.parametrize("mistake", USUAL)
def test_the_usual_mistakes(mistake, name):
    old, new, line, fix = USUAL[mistake]
    result = command(name, write("bad.yaml", BASE.replace(old, new)))
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"error: bad.yaml:{line}: ")
    assert fix in result.stderr
    assert result.stderr.count("\n") == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        # Keys in the wrong place, or by another name
        ("batch_size=2", "it belongs under `data`"),
        ("batchsize=2", "did you mean `data.batch_size`?"),
        ("lr=1", "did you mean `optimizer.learning_rate`?"),
        ("train.seed=1", "it belongs at the top level"),
        ("optimizer.epochs=1", "it belongs under `train`"),
        ("optimizer.warmup_steps=1", "it belongs under `optimizer.learning_rate`"),
        ("optimizer.lr=1", "did you mean `learning_rate`?"),
        ("optimizer={type: Adam, momentum: 1}", "Adam has no key `momentum`; choose from beta1"),
        ("optimizer.learning_rate={type: cosine, lr: 1}", "did you mean `max_lr`?"),
        ("network.1={type: Conv2d, groups: 1}", "did you mean `group`?"),
        ("network.fc.out_features=1", "did you mean `out_channels`?"),
        ("network.1=Linear", "there is no cell `Linear`; did you mean `Dense`?"),
        ("network.1=Zzz", "`mstrain list cell` shows them all"),
        ("network=[Dense: {out_channels: 1}]", "this cell needs a `type: NAME`; it has `Dense`"),
        ("device=cuda", "did you mean `gpu`?"),
        ("device=Ascend", "does not run on Ascend"),
        # Habits from other languages
        ("amp=02", "write `O2`, with the letter O and not a zero"),
        ("amp=00", "write `O0`, with the letter O and not a zero"),
        ("optimizer.momentum=0,9", "numbers take a decimal point and no commas"),
        ("optimizer={momentum: 0,9}", "numbers take a decimal point and no commas"),
        ("data.input_shape=(2, 3)", "lists take square brackets"),
        ("data={input_shape: (2, 3)}", "lists take square brackets"),
        ("network.fc.weight_init=None", "write `null` to leave a key out"),
        ("train={steps:3}", "with a space after the colon"),
        # Values
        ("train.steps=2.5", "`steps` must be a whole number above 0, not 2.5"),
        ("train.steps=true", "`steps` must be a whole number above 0, not true"),
        ("optimizer.momentum=1e999", "`momentum` must be a number, not 1e999"),
        ("optimizer.momentum=9", "momentum must lie between 0 and 1, not 9"),
        ("optimizer={type: SGD, momentum: 9}", "momentum must lie between 0 and 1"),
        ("optimizer={type: SGD, dampening: 9}", "dampening must lie between 0 and 1"),
        ("optimizer={type: LARS, momentum: 9}", "momentum must lie between 0 and 1"),
        ("optimizer={type: RMSProp, momentum: 9}", "momentum must lie between 0 and 1"),
        ("optimizer.learning_rate=1e300", "float32 holds numbers up to 3.4e38"),
        ("optimizer.learning_rate=[1, 1e300]", "float32 holds numbers up to 3.4e38"),
        ("optimizer.loss_scale=1e300", "float32 holds numbers up to 3.4e38"),
        ("network.1={type: LeakyReLU, alpha: -1e39}", "float32 holds numbers up to 3.4e38"),
        ("optimizer.loss_scale=1e-60", "is 0 in float32"),
        ("optimizer={type: Adam, eps: 1e-60}", "is 0 in float32"),
        ("optimizer.learning_rate=[1, x]", "must be a list of numbers from 0, not 'x'"),
        ("optimizer.learning_rate=cosine", "cosine needs `max_lr`: a number"),
        ("optimizer=Momentum", "Momentum needs a `learning_rate`"),
        ("network.fc.weight_init=he_norml", "did you mean `he_normal`?"),
        ("network.fc.out_channels=0", "out_channels must be a whole number from 1 up"),
        ("network.fc.out_channels=null", "Dense needs `out_channels`"),
        ("network=[]", "`network` must be a list of at least one cell"),
        ("network=[ReLU]", "no parameters to train"),
        ("loss=null", "the config needs `loss`"),
        # Wiring
        ("network.1.name=fc", "is already called `fc`"),
        ("network.1.name=a.b", "a name without dots"),
        ("network.fc.inputs=[1]", "`inputs` names `1`, which is no earlier cell of this list"),
        ("network.outputs=[fcc]", "did you mean `fc`?"),
        ("network.1.inputs=fc.1", "there is no `fc.1`"),
        ("network.1.inputs=[input, fc]", "it takes another number of tensors"),
        ("network.outputs=[fc, 2]", "it takes another number of tensors"),
        ("network.1=Add", "name them under `inputs`"),
    ],
)
def test_the_message_says_what_to_do(override, message):
    assert message in refusal(override)


@pytest.mark.parametrize(
    "loss", ["CrossEntropyLoss", "{type: SoftmaxCrossEntropyWithLogits, sparse: true}"]
)
def test_images_that_reach_the_loss_ask_for_flatten(loss):
    assert "with Flatten and then Dense" in refusal("data.input_shape=[2, 4, 4]", f"loss={loss}")


@pytest.mark.parametrize("loss", ["MSELoss", "L1Loss", "BCEWithLogitsLoss"])
@pytest.mark.parametrize("labels", ["{classes: 3}", "{classes: null, label_shape: [2]}"])
def test_images_that_reach_a_loss_on_values_ask_for_flatten(loss, labels):
    message = refusal("data.input_shape=[2, 4, 4]", f"data={labels}", f"loss={loss}")
    assert "with Flatten and then Dense" in message


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        ("AdaptiveAvgPool2d, output_size: 1000000000", "128 a side at most"),
        ("MaxPool2d, kernel_size: 100000, pad_mode: same", "they may have 16,777,216"),
        ("AvgPool2d, kernel_size: 100000000, pad_mode: same", "they may have 16,777,216"),
    ],
)
def test_a_huge_pool_is_refused(pool, message):
    network = f"network=[{{type: {pool}}}, Flatten, Dense]"
    assert message in refusal("data.input_shape=[2, 4, 4]", network)


@pytest.mark.parametrize("mode", ["graph", "pynative"])
@pytest.mark.parametrize("name", ["check", "run"])
def test_a_batch_whose_activations_do_not_fit_is_refused(name, mode):
    wide = "{type: Conv2d, out_channels: 1000000, kernel_size: 1}"
    network = f"network=[{wide}, BatchNorm2d, ReLU, AdaptiveAvgPool2d, Flatten, Dense]"
    result = command(name, "base.yaml", f"mode={mode}", "data.input_shape=[1, 999, 999]", network)
    assert result.exit_code == 2
    assert result.stderr.startswith("error: base.yaml:2: a step does not fit in memory")
    assert not Path("runs").exists()


def test_a_run_far_from_the_memory_limit_is_not_planned_twice(monkeypatch):
    monkeypatch.setattr("mstrain.train.build.memory_check.explain_step", pytest.fail)
    assert command("run", "base.yaml").exit_code == 0


def test_a_run_that_only_just_fits_is_not_refused(monkeypatch):
    peak = json.loads(command("explain", "base.yaml", "--json").stdout)["peak_bytes"]
    peak += SAVING_BYTES
    monkeypatch.setattr("mstrain.train.build.memory_check.usable_memory", lambda swap=0: peak)
    assert command("run", "base.yaml").exit_code == 0
    monkeypatch.setattr("mstrain.train.build.memory_check.usable_memory", lambda swap=0: peak - 1)
    assert command("run", "base.yaml").exit_code == 2


def test_a_wrong_item_of_a_long_list_names_its_own_line():
    config = write("bad.yaml", BASE.replace(" 0.1", "\n    - 0.1\n    - fast\n    - 0.1"))
    assert refusal(config=config).startswith("bad.yaml:12: ")


@pytest.mark.parametrize(
    ("path", "message"),
    [("base", "did you mean base.yaml?"), ("other.txt", "`mstrain init`"), (".", "a directory")],
)
def test_a_config_that_cannot_be_read(path, message):
    result = command("check", path)
    assert result.exit_code == 2
    assert message in result.stderr
