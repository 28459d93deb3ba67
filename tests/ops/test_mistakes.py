"""A call that cannot be right is refused alike in both modes."""

import pytest

from mstrain import Tensor, ops
from mstrain.errors import UsageError
from tests.formula_checks import Calling


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.astype(None), "None is not a tensor dtype"),
        (lambda x: x.flatten(start_dim=1, end_dim=0), "start_dim 1 comes after end_dim 0"),
        (lambda x: x[None].transpose(1, 2), "use swapaxes"),
        (lambda x: ops.pad(x, (-2, -2)), "crop more than"),
        (lambda x: ops.eye(-1), "cannot have -1 elements"),
        (lambda x: ops.conv2d(x[None, None], x[None, None], x[0]), "need as many biases"),
        (lambda x: ops.cross_entropy(x[:, :1], Tensor([[0], [1]])), "use BCEWithLogitsLoss"),
    ],
)
def test_the_message_names_the_mistake(call, message, mode):
    with pytest.raises(UsageError, match=message):
        Calling(call)(ops.ones((2, 3)))


@pytest.mark.parametrize(("function", "inputs"), [(ops.exp, 1), (ops.maximum, 2), (ops.where, 3)])
def test_an_extra_tensor_is_refused_and_not_written_to(function, inputs):
    extra = Tensor([0.0])
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) takes {inputs} positional"):
        function(*[Tensor([1.0])] * inputs, extra)
    assert extra.tolist() == [0]
