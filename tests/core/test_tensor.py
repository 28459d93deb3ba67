import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mstrain import Parameter, Tensor, bfloat16, bool_, float16, float32, float64, int32, int64
from mstrain.errors import ShapeError, UsageError
from tests.formula_checks import normal

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
BITWISE = [operator.and_, operator.or_, operator.xor]


def assert_same(found, expected):
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found.asnumpy(), expected, rtol=1e-12, atol=1e-14)


def small_odd_numbers(shape, dtype, seed):
    """Signs mix and ties are common, but nothing divides by zero."""
    return np.asarray(np.random.default_rng(seed).integers(-3, 3, shape) * 2 + 1, dtype)


@pytest.mark.parametrize(
    ("dtype", "operators"),
    [
        (float64, [*ARITHMETIC, *COMPARISONS, operator.truediv, operator.pow]),
        (int32, [*ARITHMETIC, *COMPARISONS, *BITWISE]),
    ],
)
@seeded
@given(shapes=arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0))
def test_binary_operators_broadcast_as_in_numpy(dtype, operators, shapes):
    a, b = (small_odd_numbers(shape, dtype, seed) for seed, shape in enumerate(shapes.input_shapes))
    for apply in operators:
        assert_same(apply(Tensor(a), Tensor(b)), apply(a, b))
        assert_same(apply(a, Tensor(b)), apply(a, b))
        assert_same(apply(Tensor(a), 3), apply(a, 3))
        assert_same(apply(3, Tensor(b)), apply(3, b))


@seeded
@given(arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2))
def test_matmul_follows_numpy(shapes):
    a, b = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes))
    assert_same(Tensor(a) @ Tensor(b), a @ b)


@seeded
@given(st.data(), arrays.array_shapes(max_dims=4, max_side=3), st.booleans())
def test_reductions_follow_numpy(data, shape, keep):
    x = small_odd_numbers(shape, float64, seed=0)
    one = st.none() | st.integers(-x.ndim, x.ndim - 1)
    axes = data.draw(one | arrays.valid_tuple_axes(x.ndim, min_size=1))
    for name in "sum", "mean", "max", "min", "var", "std":
        expected = getattr(x, name)(axes, keepdims=keep)
        assert_same(getattr(Tensor(x), name)(axes, keepdims=keep), expected)
    assert_same((Tensor(x) > 0).any(axes, keep), (x > 0).any(axes, keepdims=keep))
    assert_same((Tensor(x) > 0).all(axes, keep), (x > 0).all(axes, keepdims=keep))
    axis = data.draw(one)
    assert_same(Tensor(x).argmax(axis, keep), x.argmax(axis, keepdims=keep))
    assert_same(Tensor(x).argmin(axis, keep), x.argmin(axis, keepdims=keep))


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x.reshape(4, -1),
        lambda x: x.reshape((6, 4)).T,
        lambda x: x.flatten(),
        lambda x: x.transpose(3, 0, -2, 1),
        lambda x: x.swapaxes(0, -1),
        lambda x: x.squeeze(),
        lambda x: x.squeeze(1),
        lambda x: x.clip(-0.5, 0.25),
        lambda x: x.clip(max=x[0]),
        lambda x: -abs(+x),
        lambda x: x**2 + x**3.0 + x**-1,
        lambda x: ~(x > 0),
        lambda x: ~(x * 9).astype(int32) >> 1,
        lambda x: (x > 0).sum(),
        lambda x: x.var(-1, ddof=1),
        lambda x: sum(x),
    ],
)
def test_expressions_that_read_alike_in_numpy(expression):
    x = normal(2, 1, 3, 4)
    assert_same(expression(Tensor(x)), expression(x))


@pytest.mark.parametrize("name", ["abs", "cos", "exp", "log", "sin", "sqrt", "square", "tanh"])
def test_elementwise_methods(name):
    x = np.abs(normal(5))
    assert_same(getattr(Tensor(x), name)(), getattr(np, name)(x))


def test_methods_with_other_names_than_in_numpy():
    array = normal(2, 3, 4)
    x = Tensor(array)
    assert_same(x.sigmoid(), 1 / (1 + np.exp(-array)))
    assert_same(x.flatten(start_dim=1).unsqueeze(-1), array.reshape(2, 12, 1))
    assert_same(x.view(6, 4).pow(2).matmul(x[0, 0]), array.reshape(6, 4) ** 2 @ array[0, 0])
    assert_same(
        x.masked_fill(x[0] > 0, 9).to(float32), np.where(array[0] > 0, 9, array).astype("f")
    )


@pytest.mark.parametrize(
    ("tensor", "dtype"),
    [
        (Tensor([1.5]), float32),
        (Tensor([1]), int64),
        (Tensor(True), bool_),
        (Tensor(np.ones(1)), float64),
        (Tensor([1], float16) * 2.5, float16),
        (Tensor([1], float16) + Tensor([1], int64), float16),
        (Tensor([1], float16) + Tensor([1], bfloat16), float32),
        (Tensor([1], int32) + 1, int32),
        (Tensor([1], int32) * 0.5, float32),
        (Tensor([1], int32) / 2, float32),
        (Tensor([1], int32).mean(), float32),
    ],
)
def test_dtypes(tensor, dtype):
    assert tensor.dtype == dtype


def test_a_tensor_shares_nothing_with_its_arrays():
    source = np.zeros(2)
    tensor = Tensor(source)
    source[0] = tensor.asnumpy()[1] = 1
    assert tensor.tolist() == [0, 0]


def test_augmented_assignment_leaves_other_names_alone():
    first = second = Tensor([1.0])
    second += 1
    assert (first.tolist(), second.tolist()) == ([1], [2])


def test_operators_read_a_parameter_s_present_value():
    weight = Parameter([1.0])
    before = +weight
    weight.set_data([2.0])
    assert (before.tolist(), (weight * 3).tolist(), weight.var().tolist()) == ([1], [6], 0)


def test_a_float16_mean_and_deviation_are_right_where_their_sums_overflow():
    x = Tensor([60000.0, 58000.0] * 2, float16)
    assert float(x.mean()) == pytest.approx(59000, rel=1e-3)
    assert float(x.std()) == pytest.approx(1000, rel=0.02)


def test_conversions_to_python():
    assert (float(Tensor([1.5])), int(Tensor(2.9)), bool(Tensor(0))) == (1.5, 2, False)
    assert ("abc"[Tensor(1)], f"{Tensor(0.5):.2f}", len(Tensor([1, 2]))) == ("b", "0.50", 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + x.T, ShapeError, r"\(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda x: x @ x, ShapeError, "3 is not 2"),
        (lambda x: x.reshape(4, -1), ShapeError, "do not fill"),
        (lambda x: x.sum(2), ShapeError, "axis 2 does not exist"),
        (lambda x: x.sum((1, -1)), ShapeError, "twice"),
        (lambda x: x.squeeze(0), ShapeError, "not of size 1"),
        (lambda x: x.transpose(0, 0), ShapeError, "not an order"),
        (lambda x: x[x[0], x[0]], ShapeError, "must be integers"),
        (lambda x: x.astype(complex), UsageError, "not a tensor dtype"),
        (lambda x: operator.setitem(x, 2, 1), IndexError, "outside an axis"),
        (lambda x: len(x[0, 0]), TypeError, "scalar"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor(normal(2, 3)))
