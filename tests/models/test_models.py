import numpy as np
import pytest

from mstrain import Tensor, float32, float64, int32, models, nn, ops
from mstrain.core.registry import registered
from mstrain.core.shapes import Spec
from mstrain.core.tracing import trace_graph
from mstrain.errors import ShapeError
from tests import formulas as f
from tests.formula_checks import assert_float32_close, normal, randomize

IMAGES, IDS = Spec((2, 1, 32, 32), float32), Spec((2, 6), int32)
OF_OTHER_DATA = "forecast", "pretrained", "tabular"


def build(model, spec, **arguments):
    return model(**model.infer_arguments(spec) | arguments)


def pooled_size(net, side):
    """The height of the last feature map."""
    graph = trace_graph(net, Spec((1, 3, side, side), float32))
    return [node for node in graph.nodes if str(node.primitive) == "conv"][-1].shape[2]


def test_the_registry_and_the_package_name_the_same_models():
    cells = registered("cell").items()
    ours = {name: cls for name, cls in cells if cls.__module__.startswith("mstrain.models")}
    assert ours == {name: getattr(models, name) for name in models.__all__}


@pytest.mark.parametrize("name", [name for name in models.__all__ if name not in OF_OTHER_DATA])
def test_every_model_fits_its_input_and_uses_all_its_parameters(name):
    spec, shape = (IDS, (2, 6, 7)) if name == "gpt" else (IMAGES, (2, 7))
    shape = (2, 7, 32, 32) if name == "unet" else shape
    net = build(getattr(models, name), spec, num_classes=7).set_train()
    graph = trace_graph(net, spec)
    assert graph.outputs[0].shape == shape
    assert set(graph.reads) >= set(net.get_parameters())


@pytest.mark.parametrize(
    ("model", "published"),
    [
        (models.lenet5, 61_706),
        (models.resnet20, 272_474),
        (models.resnet18, 11_689_512),
        (models.resnet50, 25_557_032),
        (models.mobilenet_v2, 3_504_872),
    ],
)
def test_parameter_counts_are_the_known_ones(model, published):
    assert sum(parameter.size for parameter in model().trainable_params()) == published


@pytest.mark.parametrize("side", [4, 8, 12, 28, 31, 32, 57])
def test_lenet_takes_any_image_size(side):
    spec = Spec((2, 3, side, side + 1), float32)
    assert trace_graph(build(models.lenet5, spec), spec).outputs[0].shape == (2, 10)


@pytest.mark.parametrize("size", [(1, 1), (5, 8), (33, 17)])
def test_unet_gives_logits_for_every_pixel_of_any_image(size):
    spec = Spec((2, 1, *size), float32)
    net = build(models.unet, spec, num_classes=3, width=4)
    assert trace_graph(net, spec).outputs[0].shape == (2, 3, *size)


@pytest.mark.parametrize("model", [models.resnet18, models.mobilenet_v2])
def test_the_stem_decides_how_far_the_image_shrinks(model):
    assert pooled_size(model(), 224) == 7
    assert pooled_size(model(stem="cifar"), 32) == 4


def test_resnets_use_the_names_of_timm():
    shapes = {name: each.shape for name, each in models.resnet50().parameters_dict().items()}
    assert shapes["conv1.weight"] == (64, 3, 7, 7)
    assert shapes["layer1.0.downsample.0.weight"] == (256, 64, 1, 1)
    assert shapes["layer3.5.conv2.weight"] == (256, 256, 3, 3)
    assert shapes["layer4.2.bn3.moving_mean"] == (2048,)
    assert shapes["fc.weight"] == (1000, 2048)


def test_zero_init_last_makes_each_block_its_shortcut():
    block, x = models.resnet20(zero_init_last=True).layer1[1], np.abs(normal(2, 16, 3, 3))
    assert_float32_close(block.set_train()(Tensor(x, float32)), x)


def test_resnet20_follows_its_formula(mode):
    net, x = models.resnet20(3, 1).set_train(), normal(3, 1, 8, 8)
    p = randomize(net, float64)

    def unit(x, conv, norm, stride=1):
        margin = p[f"{conv}.weight"].shape[2] // 2
        x = f.conv(x, p[f"{conv}.weight"], (stride, stride), ((margin, margin),) * 2)
        x = f.standardized(x, (0, 2, 3), 1e-5)
        return f.per_channel(x, p[f"{norm}.gamma"], p[f"{norm}.beta"])

    y = unit(x, "conv1", "bn1").clip(0)
    for stage, block in np.ndindex(3, 3):
        at, stride = f"layer{stage + 1}.{block}.", 2 if stage and not block else 1
        branch = unit(unit(y, at + "conv1", at + "bn1", stride).clip(0), at + "conv2", at + "bn2")
        y = unit(y, at + "downsample.0", at + "downsample.1", 2) if stride == 2 else y
        y = (y + branch).clip(0)
    expected = y.mean((2, 3)) @ p["fc.weight"].T + p["fc.bias"]
    np.testing.assert_allclose(net(Tensor(x)).asnumpy(), expected, rtol=1e-9)


def test_gpt_follows_its_formula(mode):
    net, ids = models.gpt(5, context=6, embed_dim=8, depth=2, num_heads=2), np.array([[4, 0, 2, 2]])
    p = randomize(net, float64)

    def norm(x, at):
        return f.standardized(x, -1, 1e-5) * p[f"{at}.gamma"] + p[f"{at}.beta"]

    def dense(x, at):
        return x @ p[f"{at}.weight"].T + p[f"{at}.bias"]

    x = p["tokens.embedding_table"][ids] + p["positions.embedding_table"][:4]
    for at in "blocks.0.", "blocks.1.":
        own = {name.removeprefix(at + "attention."): value for name, value in p.items()}
        x = x + f.attention(*[norm(x, at + "norm1")] * 3, own, 2, f.future(4))[0]
        x = x + dense(f.tanh_gelu(dense(norm(x, at + "norm2"), at + "fc1")), at + "fc2")
    np.testing.assert_allclose(net(Tensor(ids)).asnumpy(), dense(norm(x, "norm"), "fc"), rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "arguments", "x", "y"),
    [
        (models.mlp, {"hidden": (16,)}, normal(4, 2, 3), np.arange(4)),
        (models.lenet5, {}, normal(4, 1, 8, 8), np.arange(4)),
        (models.gpt, {"embed_dim": 16, "depth": 1}, np.array([[0, 1, 2]]), np.array([[1, 2, 3]])),
        (models.unet, {"width": 8, "depth": 1}, normal(1, 1, 3, 4), np.tri(3, 4, dtype=int)[None]),
    ],
    ids=["mlp", "lenet5", "gpt", "unet"],
)
def test_a_small_model_learns_a_batch_by_heart(model, arguments, x, y, mode):
    x, y = Tensor(x, float32 if x.dtype == float64 else None), Tensor(y)
    net = build(model, x.spec, num_classes=4, **arguments)
    optimizer = nn.Adam(net.trainable_params(), 0.02)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer).set_train()
    losses = [float(step(x, y)) for _ in range(30)]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("model", [models.resnet20, models.lenet5, models.gpt])
def test_rows_of_features_are_refused_with_the_shape_that_fits(model):
    with pytest.raises(ShapeError, match=r"takes .*\(batch, "):
        model.infer_arguments(ops.ones((2, 5)).spec)
