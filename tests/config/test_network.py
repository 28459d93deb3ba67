"""What a config's network computes, against NumPy."""

import numpy as np
import pytest

from mstrain import Tensor, float16, float32
from mstrain.train.build.dry_run import summarize_cells
from tests.config.helpers import experiment, extended, logged, shapes, trained, weights

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


def built(text, *overrides):
    """The network, and a function that applies one of its Dense cells in float64."""
    network = experiment(*overrides, config=extended(text)).network
    values = {each.name: each.asnumpy().astype(np.float64) for each in network.get_parameters()}
    return network, lambda name, x: x @ values[f"{name}.weight"].T + values[f"{name}.bias"]


def assert_close(found, expected):
    np.testing.assert_allclose(found.asnumpy(), expected, rtol=1e-5, atol=1e-6)


def test_sizes_follow_from_the_data():
    config = extended("""
        data: {input_shape: [2, 6, 6], classes: 7}
        network:
          - {type: Conv2d, out_channels: 4, kernel_size: 3, stride: 2}
          - BatchNorm2d
          - Flatten
          - {name: fc, type: Dense, has_bias: false}
          - Softmax
    """)
    assert shapes(config=config) == {
        "0.weight": (4, 2, 3, 3),
        "1.gamma": (4,),
        "1.beta": (4,),
        "fc.weight": (7, 36),
    }


def test_the_last_size_follows_from_values_too():
    regression = "data={classes: null, label_shape: 9}", "loss=MSELoss"
    assert shapes(*regression)["2.weight"] == (9, 5)
    assert shapes(*regression, "network=mlp")["fc.weight"] == (9, 128)


def test_a_size_that_is_given_stays():
    assert shapes("network.2.out_channels=8")["2.weight"] == (8, 5)
    assert shapes("network={type: mlp, num_classes: 8}")["fc.weight"] == (8, 128)


@pytest.mark.parametrize(
    ("network", "kernel"),
    [
        ("resnet20", 3),
        ("{type: resnet20, stem: ImageNet}", 7),
        ("resnet18", 7),
        ("{type: resnet18, stem: cifar}", 3),
    ],
)
def test_stems(network, kernel):
    found = shapes("data.input_shape=[2, 8, 8]", f"network={network}")
    assert found["conv1.weight"][1:] == (2, kernel, kernel)
    assert found["fc.bias"] == (3,)


def test_branches_and_joins(mode):
    network, dense = built("""
        network:
          - {name: a, type: Dense, out_channels: 6}
          - Tanh
          - {name: sum, type: Add, inputs: [input, a, 1]}
          - {name: product, type: Mul, inputs: [a, sum]}
          - {type: Concat, inputs: [product, input]}
          - Dense
    """)
    a = dense("a", X)
    assert_close(network(Tensor(X)), dense("5", np.hstack([a * (X + a + np.tanh(a)), X])))


def test_each_repeat_has_its_own_weights_and_its_own_input():
    network, dense = built("""
        network:
          - name: blocks
            type: Sequential
            repeat: 3
            layers:
              - {name: fc, type: Dense, out_channels: 6}
              - {type: Add, inputs: [input, fc]}
          - Dense
    """)
    x = X
    for index in range(3):
        x = x + dense(f"blocks.{index}.fc", x)
    assert_close(network(Tensor(X)), dense("1", x))
    assert not np.allclose(dense("blocks.0.fc", X), dense("blocks.1.fc", X))


def test_each_repeat_infers_its_own_sizes():
    grows = "{type: Dense, out_channels: 2}, {type: Concat, inputs: [input, 0]}"
    found = shapes(f"network=[{{type: Sequential, repeat: 3, layers: [{grows}]}}, Dense]")
    assert [found[f"0.{index}.0.weight"][1] for index in range(3)] == [6, 8, 10]


def test_several_outputs_go_on_together_or_one_by_one():
    network, dense = built("""
        network:
          - name: both
            type: Sequential
            layers: [{type: Dense, out_channels: 3}, ReLU]
            outputs: [1, 0]
          - {name: all, type: Concat}
          - {name: second, type: Tanh, inputs: [both.1]}
          - {type: Concat, inputs: [all, second]}
    """)
    a = dense("both.0", X)
    assert_close(network(Tensor(X)), np.hstack([np.maximum(a, 0), a, np.tanh(a)]))


def test_input_gradient(mode):
    network, dense = built("""
        data: {classes: null, label_shape: [6]}
        loss: MSELoss
        network:
          type: InputGradient
          network: [{type: Dense, out_channels: 4}, Tanh, {type: Dense, out_channels: 1}]
    """)

    def height(x):
        return dense("network.2", np.tanh(dense("network.0", x)))

    slopes = [(height(X + step) - height(X - step)) / 2e-6 for step in np.eye(6) * 1e-6]
    assert_close(network(Tensor(X)), np.hstack(slopes))


def dtypes(*overrides):
    return {cell.path: cell.outputs[0].dtype for cell in summarize_cells(experiment(*overrides))}


def test_to_float_overrides_the_parent_and_the_amp_level():
    expected = {"": float16, "fc": float16, "1": float32, "2": float16}
    assert dtypes("network.to_float=float16", "network.1.to_float=float32") == expected
    assert dtypes("amp=O3", "network.1.to_float=float32") == expected


def test_an_initializer_is_a_name_a_number_or_a_mapping():
    config = "network.fc={out_channels: 500, weight_init: {type: normal, sigma: 3}, bias_init: 2}"
    values = experiment(config, "network.2.weight_init=ones").network.parameters_dict()
    assert values["fc.weight"].asnumpy().std() == pytest.approx(3, rel=0.05)
    assert (values["fc.bias"].asnumpy() == 2).all()
    assert (values["2.weight"].asnumpy() == 1).all()


def test_a_loss_in_the_network_is_averaged_like_one_outside():
    outside = "data={classes: null, label_shape: [5]}", "network.2=null", "loss=MSELoss"
    inside = (
        "network=[{name: fc, type: Dense, out_channels: 5, inputs: input.0}, ReLU,"
        " {type: MSELoss, reduction: none, inputs: [1, input.1]}]"
    )
    expected = logged(trained(*outside), "loss")
    for changes in [inside, "loss=none"], ["loss.reduction=none"]:
        assert logged(trained(*outside, *changes), "loss") == pytest.approx(expected, rel=1e-6)


def test_the_seed_fixes_the_run_alike_in_both_modes():
    first = weights(trained("network.1=Dropout"))
    graph = weights(trained("network.1=Dropout", "mode=graph", "seed=0"))
    other = weights(trained("network.1=Dropout", "seed=1"))
    np.testing.assert_allclose(graph["fc.weight"], first["fc.weight"], atol=1e-6)
    assert not np.allclose(other["fc.weight"], first["fc.weight"], atol=1e-2)


def test_the_resolved_config_repeats_the_run():
    config = extended("""
        amp: {level: O1, dtype: bfloat16}
        network:
          - {name: "010", type: Dense, out_channels: 6, weight_init: {type: uniform, scale: 0.5}}
          - {type: Sequential, repeat: 2, layers: [BatchNorm1d, [Dropout]], outputs: [1]}
          - {name: "1e3", type: Add, inputs: [010, 1.0]}
          - {type: mlp, hidden: 4, inputs: 1e3, to_float: float32}
        loss: {weight: [1, 2, 3]}
        optimizer:
          type: LARS
          learning_rate: {type: cosine, max_lr: 0.1, warmup_epochs: 0.5}
          epsilon: 1e-8
          groups: [{params: "*bias", lr: [0.5, 0.25]}]
    """)
    first = trained(config=config)
    second = trained(config=first / "config.yaml")
    assert (second / "config.yaml").read_text() == (first / "config.yaml").read_text()
    np.testing.assert_equal(weights(second), weights(first))
