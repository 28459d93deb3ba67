import numpy as np
import pytest

from mstrain import Parameter, Tensor, grad, nn, ops, value_and_grad
from mstrain.errors import UsageError

X, Y = Tensor(2.0), Tensor(5.0)


def values(tree):
    return tuple(map(values, tree)) if isinstance(tree, tuple) else tree.tolist()


class Product(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w = Parameter(3.0)

    def construct(self, x, y):
        return self.w * x * y

    def twice(self, x, y):
        return 2 * self(x, y)


def test_positions_and_weights(mode):
    net = Product()
    assert values(grad(net)(X, Y)) == 15
    assert values(grad(net, (1, 0))(X, Y)) == (6, 15)
    assert values(grad(net, None, net.w)(X, Y)) == 10
    assert values(grad(net, 1, net.trainable_params())(X, Y)) == (6, (10,))
    assert values(value_and_grad(net, (0, 1), net.w)(X, Y)) == (30, ((15, 6), 10))


def test_aux_outputs_are_returned_and_not_differentiated(mode):
    def function(x):
        return x * x, x * 100

    assert values(grad(function)(X)) == 104
    assert values(grad(function, has_aux=True)(X)) == (4, (200,))
    assert values(value_and_grad(function, has_aux=True)(X)) == ((4, 200), 4)


def test_get_all_follows_nested_inputs_and_leaves_out_constants(mode):
    gradient = ops.GradOperation(get_all=True)(lambda pair, n, z: pair[0] * pair[1] * n + z)
    assert values(gradient((X, Y), 2, np.array(1, np.float32))) == ((10, 4), 1)


def test_sens_weights_the_outputs(mode):
    gradient = ops.GradOperation(sens_param=True)(lambda x: (x * x, x))
    x, sens = Tensor([1.0, 2.0]), (Tensor([1.0, 10.0]), Tensor([0.5, 0.0]))
    assert values(gradient(x, sens)) == [2.5, 40]


def test_other_uses_of_the_same_tensor_do_not_count(mode):
    assert values(grad(lambda x, y: x * y * y, (0, 1))(X, X)) == (4, 8)
    assert values(grad(lambda x: x * X)(X)) == 2


def test_nested_gradients_keep_their_variables_apart(mode):
    assert values(grad(lambda x: x * grad(lambda y: x + y)(x))(X)) == 1


def test_third_derivative(mode):
    assert grad(grad(grad(ops.sin)))(X).item() == pytest.approx(-np.cos(2), rel=1e-6)


def test_stop_gradient(mode):
    assert values(grad(lambda x: x * ops.stop_gradient(x))(X)) == 2


@pytest.mark.parametrize("kind", ["cell", "method", "function", "gradient"])
def test_a_gradient_made_anew_in_a_loop_compiles_once(graph_mode, kind):
    net = Product()

    def function(x, y):
        return net(x, y)

    make, slope = {
        "cell": (lambda: grad(net), 5),
        "method": (lambda: grad(net.twice), 10),
        "function": (lambda: grad(function), 5),
        "gradient": (lambda: grad(grad(net), 1), 1),
    }[kind]
    for weight in 1.0, 2.0, 3.0:
        net.w.set_data(weight)
        assert values(make()(X, Y)) == slope * weight
    assert make().graph_cache.builds == 1


def test_a_cell_and_its_gradients_do_not_share_graphs(graph_mode):
    net = Product()
    calls = net, grad(net), grad(net, 1), grad(net.twice), value_and_grad(net)
    assert [values(call(X, Y)) for call in calls] == [30, 15, 6, 30, (30, 15)]


def test_training_through_a_gradient_matches_finite_differences(mode):
    net = nn.SequentialCell([nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh()]).set_train()
    net.to_float("float64")
    x = Tensor(np.random.default_rng(0).normal(size=(3, 1, 3, 3)))
    weight = net.cells()[0].weight = Parameter(net.cells()[0].weight.astype("float64"))
    both = value_and_grad(lambda x: (grad(net)(x) ** 2).sum(), None, weight)
    start, direction = weight.asnumpy(), np.random.default_rng(1).normal(size=weight.shape)
    slope = (both(x)[1].asnumpy() * direction).sum()
    ends = []
    for distance in 1e-6, -1e-6:
        weight.set_data(start + distance * direction)
        ends.append(both(x)[0].item())
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: grad(ops.sin, None), "nothing to differentiate"),
        (lambda: grad(ops.sin, (0, 0)), "distinct"),
        (lambda: grad(ops.sin, 1)(X), "argument 1"),
        (lambda: grad(ops.sin)(2.0), "hold a Tensor"),
        (lambda: grad(ops.sin, weights=[X]), "holds parameters"),
        (lambda: grad(ops.sin, has_aux=True)(X), "two outputs"),
        (lambda: grad(lambda x: 1.0)(X), "no tensor"),
        (lambda: grad(ops.sin, sens_param=True)(X, (X, X)), "2 tensors"),
        (lambda: grad(ops.sin, sens_param=True)(X, Tensor([1.0, 2.0])), "shape"),
        (lambda: ops.GradOperation(get_by_list=True)(ops.sin), "needs the weights"),
    ],
)
def test_mistakes_are_named(mode, mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()


def test_gradients_pass_through_a_list_of_tensors(mode):
    def listed(x, y):
        return Tensor([[x, 1.0], [x * y, y]])

    value, gradients = value_and_grad(listed, (0, 1))(X, Y)
    assert (value.tolist(), values(gradients)) == ([[2, 1], [10, 5]], (6, 3))


def test_a_weight_that_is_clipped_before_its_use_keeps_its_gradient(mode):
    class Clipped(Product):
        def construct(self, x, y):
            self.w.set_data(self.w.clamp(-1, 1) + 0 * x)
            return self.w * x * y

    net = Clipped()
    assert values(grad(net, 0, net.w)(X, Y)) == (5, 10)


def test_an_integer_argument_has_no_gradient_to_ask_for(mode):
    with pytest.raises(UsageError, match="argument 0 is int64"):
        grad(lambda x: x * x)(Tensor(3))
    assert values(ops.GradOperation(get_all=True)(ops.mul)(X, Tensor(3))) == (3, 0)
    assert values(grad(ops.mul, (0, 1))(X, Tensor(3))) == (3, 0)


def test_a_batch_of_one_may_be_set_against_itself():
    assert ops.cross_entropy(Tensor([[2.0]]), ops.eye(1)).item() == 0


@pytest.mark.parametrize("sens", [(3.0, Tensor(1.0)), (np.float32(3), 1)])
def test_numbers_may_weight_the_outputs(sens, mode):
    assert values(grad(lambda x: (x * x, x), sens_param=True)(X, sens)) == 13
