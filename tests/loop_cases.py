"""Functions of (sequence, state, weight) with loops and branches, for every way to run a graph."""

import mstrain as ms
from mstrain import ops
from mstrain.runtime.pytree import tensors_in
from tests.compiling import normal

ARRAYS = normal(5, 6, 4), normal(6, 4), normal(4, 4) / 2


def recurrence(xs, h, w):
    def turn(h, x):
        h = ops.tanh(h @ w + x + w[0])
        return h, h * x

    return ops.scan(turn, h, xs)


def backwards_with_a_swap(xs, h, w):
    def turn(state, x):
        a, b, count = state
        return (b, ops.sin(a) * x, count + 1), {"count": count, "row": (a @ w).T}

    (a, b, count), rows = ops.scan(turn, (h, -h, 0.0), xs, reverse=True)
    return a, b * count, rows


def draws(xs, h, w):
    h, counts = ops.scan(lambda h, x: (ops.dropout(h @ w + x, 0.3), ops.rand()), h, xs)
    return h * ops.rand(6, 4), counts


def data_count(xs, h, w):
    def turn(state):
        return ops.tanh(state[0] @ w) + xs[state[1] % 5], state[1] + 1, state[2] + state[0].abs()

    return ops.while_loop(lambda state: state[2].mean() < 5, turn, (h, 0, h * h))[::2]


def branch(xs, h, w):
    taken = ops.cond(h.square().sum() > 0, lambda x: ops.exp(x @ w), lambda x: x * w[0], h)
    return taken, ops.cond(h.square().sum() < 0, lambda: ops.log(-xs * xs) @ w, lambda: xs)


def nested(xs, h, w):
    def turn(h, x):
        h = ops.scan(lambda g, _: (ops.sigmoid(g @ w) * x, None), h, length=2)[0]
        return ops.cond(x.sum() > 0, lambda: ops.softmax(h @ w), lambda: h + 1), h.sum()

    return ops.scan(turn, h, xs)


def convolution(xs, h, w):
    kernel = w.reshape(4, 4, 1, 1).broadcast_to((4, 4, 3, 3)) / 4
    image = xs.transpose(1, 2, 0).reshape(2, 4, 3, 5)
    return ops.scan(
        lambda x, _: (ops.tanh(ops.conv2d(x, kernel, pad_mode="same")), x), image, length=3
    )


CASES = {
    case.__name__: case
    for case in (recurrence, backwards_with_a_swap, draws, data_count, branch, nested, convolution)
}


def with_gradients(function):
    """The function that gives one number from all of `function`'s results, and its gradients."""

    def total(*inputs):
        results = tensors_in(function(*inputs))
        weights = [ops.cos(ops.arange(x.size).astype(x.dtype)).reshape(x.shape) for x in results]
        return sum((x * weight).sum() for x, weight in zip(results, weights, strict=True))

    def both(*inputs):
        return tensors_in(ms.value_and_grad(total, tuple(range(len(inputs))))(*inputs))

    return both


def eagerly(function, *arrays):
    ms.set_seed(0)
    return [each.asnumpy() for each in function(*map(ms.Tensor, arrays))]
