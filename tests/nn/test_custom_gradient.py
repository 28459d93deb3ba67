"""`Cell.bprop`. The numbers are MindSpore 2.10's, except for weights that `bprop` leaves out."""

import pytest

from mstrain import Parameter, Tensor, amp, float16, float32, grad, nn, ops
from mstrain.errors import ShapeError, UsageError
from mstrain.runtime.pytree import map_tensors

TWO, THREE = Tensor(2.0), Tensor(3.0)


class Custom(nn.Cell):
    def __init__(self, forward, backward):
        super().__init__()
        self.forward, self.backward = forward, backward

    def construct(self, *inputs):
        return self.forward(*inputs)

    def bprop(self, *arguments):
        return self.backward(*arguments)


class Scale(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w, self.b = Parameter(3.0), Parameter(0.0)

    def construct(self, x, power=1):
        return x**power * self.w + x * self.b

    def bprop(self, x, power, out, dout):
        return (dout * 7, None), {self.w: dout * 11}


def numbers(tree):
    return map_tensors(float, tree)


def test_only_the_path_through_the_cell_is_reversed(mode):
    reverse = Custom(lambda x: x, lambda x, out, dout: (-dout,))
    assert float(grad(lambda x: reverse(x) * 3 + x)(TWO)) == -2


def test_a_gradient_passes_where_construct_has_none(mode):
    rounded = Custom(lambda x: x.astype("int32").astype(float32), lambda x, out, dout: dout)
    assert float(grad(rounded)(TWO)) == 1


def test_several_inputs_and_outputs(mode):
    cell = Custom(
        lambda x, y: (x * y, x + y),
        lambda x, y, out, dout: (dout[0] * 10 + dout[1] * 100 + out[0], y * dout[0]),
    )
    assert numbers(grad(cell, (0, 1))(TWO, THREE)) == (116, 3)
    assert numbers(grad(lambda x, y: cell(x, y)[0], (0, 1))(TWO, THREE)) == (16, 3)
    assert float(grad(lambda x: cell(x, x)[0])(TWO)) == 16


def test_the_outer_bprop_wins_and_higher_orders_differentiate_it(mode):
    square = Custom(lambda x: x * x, lambda x, out, dout: (x * out * dout,))
    assert float(grad(Custom(square, lambda x, out, dout: (dout * 5,)))(TWO)) == 5
    assert float(grad(grad(square))(TWO)) == 20


def test_a_weight_gets_what_bprop_gives_or_else_its_derivative(mode):
    cell = Scale()
    assert numbers(grad(cell, 0, [cell.w, cell.b])(TWO)) == (7, (11, 2))
    of_b = grad(lambda x: cell(x) * x, None, cell.b)
    assert float(grad(of_b)(TWO)) == 4


def test_gradients_take_the_dtype_of_their_input(mode):
    def backward(x, out, dout):
        assert (x.dtype, out.dtype, dout.dtype) == (float32, float16, float16)
        return (dout * 4,)

    found = grad(amp.auto_mixed_precision(Custom(lambda x: x * 2, backward), "O3"))(TWO)
    assert (found.dtype, float(found)) == (float32, 4)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ((TWO, TWO), "returns 2 gradients, but construct has 1"),
        ((ops.ones((3,)),), r"input 0 a gradient of shape \(3,\); it must be \(\)"),
        (((TWO,), {Parameter(1.0, "other"): TWO}), "'other', which is not the cell's"),
    ],
)
def test_mistakes_are_named(returned, message):
    with pytest.raises((ShapeError, UsageError), match=message):
        grad(Custom(lambda x: x, lambda *_: returned))(TWO)
