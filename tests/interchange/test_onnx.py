"""Exported graphs, run by onnxruntime, against the NumPy reference."""

import numpy as np
import pytest

from mstrain import Tensor, amp, float16, float32, int32, int64, models, nn, ops
from mstrain.compiler.graph.division import DIVISIONS
from mstrain.core import executor
from mstrain.core import primitives as p
from mstrain.core.dispatch import Primitive
from mstrain.core.random import uniform
from mstrain.core.shapes import Spec
from mstrain.errors import UsageError
from mstrain.interchange.onnx import to_onnx
from tests import loop_cases, primitive_cases
from tests.formula_checks import normal, randomize, tensors
from tests.nn.layers import test_every_layer as layers

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(autouse=True)
def reference_executor(monkeypatch):
    monkeypatch.setattr(executor, "_active", executor.ReferenceExecutor())


def exported(function, *inputs):
    samples = {f"x{at}": Spec(x.shape[1:], x.dtype) for at, x in enumerate(inputs)}
    model = to_onnx(function, samples, ["y"])
    onnx.checker.check_model(model, full_check=True)
    return model


def assert_agrees(function, *batches, tolerance=3e-6, truth=None):
    """One model takes each of the batches, which are tuples of tensors."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = exported(function, *batches[0])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for batch in batches:
        (found,) = session.run(None, {f"x{at}": x.asnumpy() for at, x in enumerate(batch)})
        expected = (truth or function)(*batch).asnumpy()
        expected = expected.astype(float32) if expected.dtype == float16 else expected
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(found, expected, 0, tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(found, expected, strict=True)
    return model


def rows(*shape, counts=(1, 4)):
    return [(Tensor(normal(count, *shape), float32),) for count in counts]


def test_every_primitive_has_a_rule_and_a_case():
    from mstrain.interchange.onnx.translation import RULES

    every = Primitive.by_name.items()
    ours = {name for name, each in every if type(each).__module__.startswith("mstrain.core")}
    decomposed = {primitive.name for primitive in DIVISIONS}
    assert set(RULES) == ours - decomposed | {"c_div", "c_fmod", "c_shift"}
    assert ours == {primitive.name for primitive, _, _ in primitive_cases.CASES}


SPECIAL = np.array([-np.inf, -3, -1, -1e-9, 0, 1e-9, 0.1, 1, 1e30, np.inf, np.nan])
OUTSIDE = np.array([[-5, -4], [3, 4]], int32)
EDGE_CASES = [
    (p.mod, [SPECIAL[1:8, None], SPECIAL[[1, 4, 6]]], {}),
    (p.floor_div, [np.array([[-1.0], [0], [1]]), np.array([0.1, 0, -3])], {}),
    (p.less_equal, [SPECIAL[:, None], SPECIAL], {}),
    (p.less, [np.array([[True], [False]]), np.array([True, False])], {}),
    (p.where, [np.array([True, False]), np.array([True, True]), np.array(False)], {}),
    (p.mul, [np.uint32([2**32 - 1, 2**31]), np.uint32([0x85EBCA6B, 3])], {}),
    (p.maximum, [np.uint32([2**32 - 1, 1] * 9), np.uint32([5, 2**31] * 9)], {}),
    (p.sub, [np.uint8([1, 200]), np.uint8([2, 100])], {}),
    (p.relu, [np.int8([-3, 4])], {}),
    (p.gather, [normal(4, 3), OUTSIDE], {"axis": 0}),
    (p.gather, [normal(3, 4) > 0, np.array(2)], {"axis": 1}),
    (p.scatter_add, [normal(2, 2, 3), OUTSIDE], {"axis": 0, "size": 4}),
    (p.strided_slice, [normal(4, 3)], {"ranges": (range(3, 1), range(3))}),
    (p.contract, [normal(2, 3), normal(4)], {"equation": "Am,n->Amn"}),
    *primitive_cases.convolutions((2, 2, 8, 9), (2, 2, 3, 2), stride=(3, 2), dilation=(1, 2)),
]


@pytest.mark.parametrize(
    ("primitive", "arrays", "params"),
    primitive_cases.CASES + EDGE_CASES,
    ids=lambda value: value.name if isinstance(value, Primitive) else "",
)
def test_primitives(primitive, arrays, params):
    operands = tensors(arrays)

    def on_first_samples(*batches):
        return primitive(*(batch[0] for batch in batches[: len(operands)]), **params)

    assert_agrees(on_first_samples, [x[None] for x in operands or [Tensor(0.0)]])


def test_log1p_keeps_the_digits_of_small_values():
    x = SPECIAL.astype(np.float32)
    model = exported(p.log1p, Tensor(x)).SerializeToString()
    (found,) = onnxruntime.InferenceSession(model).run(None, {"x0": x})
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, np.log1p(x), rtol=1e-6)


@pytest.mark.parametrize("case", layers.CASES, ids=lambda case: case.layer.__name__)
def test_layers(case):
    cell, _ = case.build(float32)
    inputs = tensors(case.inputs)
    batched = [at for at, x in enumerate(inputs) if x.ndim == inputs[0].ndim]

    def predict(*batch):
        given = dict(zip(batched, batch, strict=True))
        return cell(*(given.get(at, x) for at, x in enumerate(inputs)))

    cell.set_train(False)
    assert_agrees(predict, [inputs[at] for at in batched], [inputs[at][:1] for at in batched])


OWN_DATA = "forecast", "pretrained", "tabular"
"""These are exported in their own tests, from runs on the data that they need."""


@pytest.mark.parametrize("name", [name for name in models.__all__ if name not in OWN_DATA])
def test_models(name):
    batches = rows(3, 8, 8, counts=(1, 2))
    if name == "gpt":
        batches = [(Tensor(np.arange(count * 6).reshape(-1, 6) % 7, int32),) for count in (1, 2)]
    model = getattr(models, name)
    net = model(num_classes=7, **model.infer_arguments(batches[0][0].spec))
    for _, cell in net.cells_and_names():
        if isinstance(cell, nn.BatchNorm2d):
            randomize(cell, float32)
    operators = {node.op_type for node in assert_agrees(net, *batches, tolerance=1e-5).graph.node}
    assert "Einsum" not in operators
    assert ("MaxPool" in operators) == (name in ("lenet5", "resnet18", "resnet50", "unet"))


def test_the_gradient_of_a_convolutional_network():
    inner = nn.SequentialCell(nn.Conv2d(2, 3, 3, 2), nn.Tanh(), nn.MaxPool2d(2), nn.AvgPool2d(2))
    assert_agrees(nn.InputGradient(inner), *rows(2, 8, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x.reshape(-1, 2).T,
        lambda x: x @ x.T,
        lambda x: ops.concat([x, x[:1], Tensor(np.ones((len(x), 4)), float32)]),
        lambda x: x[::-1][1:],
        lambda x: x.argmax(0).astype(int64),
        lambda x: ops.grad(lambda y: y[1:, ::2].square().sum())(x),
    ],
)
def test_sizes_that_follow_from_the_batch(function):
    assert_agrees(function, *rows(4, counts=(2, 5)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[::2],
        lambda x: x.reshape(32, 4),
        lambda x: x / len(x) ** 0.5,
        lambda x: x + Tensor(np.arange(len(x))[:, None]),
        lambda x: x + 1 if len(x) % 2 else x,
    ],
)
def test_what_would_be_wrong_for_other_batch_sizes_is_refused(function):
    with pytest.raises(UsageError, match="cannot export with a free batch size"):
        exported(function, *rows(4)[0])


def test_a_draw_is_the_one_that_would_come_next():
    assert_agrees(lambda x: x + uniform(x.shape), *rows(5, counts=[3]))


def test_half_precision_is_exported_as_float32():
    plain, mixed = models.mlp(3, 6), models.mlp(3, 6)
    for source, target in zip(plain.get_parameters(), mixed.get_parameters(), strict=True):
        target.set_data(source)
    amp.apply_level(mixed, "O2", "bfloat16")
    assert_agrees(mixed, *rows(6), truth=plain)


@pytest.mark.parametrize("name", ["recurrence", "data_count", "branch", "nested"])
@pytest.mark.parametrize("differentiated", [False, True])
def test_loops_and_branches(name, differentiated):
    def function(x):
        xs = x.swapaxes(0, 1)
        return loop_cases.CASES[name](xs, xs[0], Tensor(loop_cases.ARRAYS[2]))[0] ** 2

    batches = [tensors([normal(rows, 5, 4)]) for rows in (3, 1)]
    assert_agrees(ops.grad(function) if differentiated else function, *batches, tolerance=2e-5)


def test_a_recurrent_layer_in_both_directions_with_lengths():
    layer = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, output="sequence")
    assert_agrees(layer, (*tensors([normal(3, 5, 4)]), Tensor([5, 2, 0])))
