import numpy as np
import pytest

from mstrain import Parameter, Tensor, float16, nn, ops
from mstrain.core.registry import registered
from mstrain.errors import UsageError

ONE = (Tensor(1.0),)


@pytest.fixture
def weight():
    return Parameter(0.0, "weight")


def test_changing_the_learning_rate_never_recompiles(graph_mode, weight):
    optimizer = nn.SGD([weight], 1.0)
    optimizer(ONE)
    optimizer.learning_rate.set_data(2.0)
    optimizer(ONE)
    optimizer.learning_rate = 4.0
    optimizer(ONE)
    assert (weight.item(), optimizer.graph_cache.builds) == (-7, 1)


def test_changing_another_setting_takes_effect(mode, weight):
    optimizer = nn.Momentum([weight], 1.0, 0.0)
    optimizer(ONE)
    optimizer.momentum, optimizer.weight_decay = 0.5, 0.25
    optimizer(ONE)
    assert weight.item() == -1 - (0.5 + 1 - 0.25)


def test_an_exhausted_list_raises_and_changes_nothing(mode, weight):
    optimizer = nn.SGD([weight], [1.0, 2.0])
    optimizer(ONE)
    assert optimizer.get_lr().item() == 2
    optimizer(ONE)
    with pytest.raises(UsageError, match="has 2 values, and step 3"):
        optimizer(ONE)
    assert (weight.item(), int(optimizer.global_step)) == (-3, 2)


def test_a_list_must_last_for_every_step_of_a_call(mode, weight):
    class Twice(nn.Cell):
        def construct(self):
            optimizer(ONE)
            optimizer(ONE)

    optimizer, twice = nn.SGD([weight], [1.0, 2.0, 4.0]), Twice()
    twice()
    with pytest.raises(UsageError, match="step 4"):
        twice()
    assert np.isfinite(weight.item())


def test_any_cell_is_a_schedule(mode, weight):
    class Rising(nn.Cell):
        def construct(self, step):
            return (step + 1) * 0.5

    optimizer = nn.SGD([weight], Rising())
    for _ in range(3):
        optimizer(ONE)
    assert (weight.item(), optimizer.get_lr().item()) == (-3, 2)


def test_groups_have_their_own_rates(mode, weight):
    other = Parameter(0.0, "other")
    optimizer = nn.SGD([{"params": [weight], "lr": [3.0, 4.0]}, {"params": [other]}], 1.0)
    optimizer(ONE * 2)
    assert (weight.item(), other.item()) == (-3, -1)
    assert [rate.item() for rate in optimizer.get_lr()] == [4, 1]


@pytest.mark.parametrize("name", registered("optimizer"))
def test_a_frozen_parameter_stays_as_it_is(mode, name):
    frozen, free = Parameter([1.0], "frozen"), Parameter([1.0], "free")
    optimizer = registered("optimizer")[name]([frozen, free], 0.1, weight_decay=0.1)
    frozen.requires_grad = False
    optimizer([Tensor([1.0])] * 2)
    assert frozen.item() == 1
    assert free.item() < 1


def test_updates_ignore_the_precision_of_enclosing_cells(mode):
    weight = Parameter(1.0, "weight")
    nn.Momentum([weight], 1e-5, 0.9).to_float(float16)(ONE)
    assert weight.item() == pytest.approx(1 - 1e-5, abs=1e-7)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: nn.SGD([]), "no parameters"),
        (lambda w: nn.SGD([w, w]), "twice"),
        (lambda w: nn.SGD([Tensor(1.0)]), "holds parameters"),
        (lambda w: nn.SGD([Parameter(1, "count")]), "cannot be trained"),
        (lambda w: nn.SGD([{"params": [w], "rate": 1}]), "no key 'rate'"),
        (lambda w: nn.SGD([w], -0.1), "from 0 up"),
        (lambda w: nn.SGD([w], [0.1, np.nan]), "from 0 up"),
        (lambda w: nn.SGD([w], "0.1"), "a list of numbers"),
        (lambda w: nn.SGD([w], nesterov=True), "needs a momentum"),
        (lambda w: nn.SGD([w], loss_scale=0), "loss_scale"),
        (lambda w: nn.Adam([w], beta2=1), "beta2"),
        (lambda w: nn.LARS([w]), "wraps another optimizer"),
        (lambda w: nn.SGD([w])(ONE * 2), "2 gradients"),
        (lambda w: nn.SGD([w])([Tensor([1.0])]), "its gradient has"),
        (lambda w: ops.ApplyMomentum()(w, Tensor(0.0), 0.1, Tensor(1.0), 0.9), "be Parameters"),
    ],
)
def test_mistakes_are_named(weight, mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake(weight)


RATES = {
    "number": lambda rate: rate,
    "list": lambda rate: [rate] * 3,
    "schedule": lambda rate: nn.ConstantSchedule(rate, total_steps=3),
}


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("second", RATES)
@pytest.mark.parametrize("first", RATES)
def test_any_kind_of_rate_can_take_the_place_of_another(first, second, wrapped, mode, weight):
    optimizer = nn.SGD([weight], RATES[first](1.0))
    optimizer = nn.LARS(optimizer, lars_filter=lambda _: False) if wrapped else optimizer
    optimizer(ONE)
    optimizer.learning_rate = RATES[second](4.0)
    optimizer(ONE)
    assert weight.item() == -5
    with pytest.raises(UsageError, match="from 0 up"):
        optimizer.learning_rate = -1.0


def test_a_setting_of_lars_reaches_the_optimizer_inside(mode, weight):
    optimizer = nn.LARS(nn.Momentum([weight], 1.0, 0.0), lars_filter=lambda _: False)
    optimizer(ONE)
    optimizer.momentum = 0.5
    optimizer(ONE)
    assert weight.item() == -2.5


def test_an_optimizer_must_have_the_networks_parameters(mode):
    net, other = nn.Dense(1, 1), nn.Dense(1, 1)
    with pytest.raises(UsageError, match="not a Dense; pass network"):
        nn.SGD(net)
    with pytest.raises(UsageError, match="depends on none of the optimizer's parameters"):
        nn.TrainOneStepCell(net, nn.SGD(other.trainable_params()))(ops.ones((1, 1)))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_rate_that_no_parameter_uses_cannot_be_set(wrapped, mode, weight):
    optimizer = nn.SGD([{"params": [weight], "lr": 1.0}], RATES["schedule"](9.0))
    optimizer = nn.LARS(optimizer, lars_filter=lambda _: False) if wrapped else optimizer
    with pytest.raises(UsageError, match="set learning_rate_group_0"):
        optimizer.learning_rate = 2.0
    optimizer.learning_rate_group_0 = RATES["list"](4.0)
    optimizer(ONE)
    assert weight.item() == -4


def test_a_network_may_pass_over_a_batch_with_a_constant():
    class Choosy(nn.Dense):
        def construct(self, x):
            return super().construct(x).sum() if x.item() else Tensor(0.0)

    net = Choosy(1, 1, weight_init="ones", has_bias=False)
    step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.25))
    assert [step(Tensor([[x]])).item() for x in (1.0, 0.0, 1.0)] == [1, 0, 0.75]
