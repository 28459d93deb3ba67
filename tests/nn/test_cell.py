import copy
import pickle

import numpy as np
import pytest

from mstrain import Parameter, ParameterTuple, Tensor, float16, float32, int32, nn, runtime
from mstrain.amp.levels import apply_level
from mstrain.errors import UsageError


class Holds(nn.Cell):
    def __init__(self, auto_prefix=True, **members):
        super().__init__(auto_prefix)
        for name, member in members.items():
            setattr(self, name, member)

    def construct(self, x):
        for cell in self.cells():
            x = cell(x)
        return x


def names(cell):
    return [parameter.name for parameter in cell.get_parameters()]


def test_a_parent_renames_parameters_to_their_attribute_paths():
    inner = Holds(weight=Parameter(1.0, "w1"), bias=Parameter(0.0))
    assert names(inner) == ["w1", "bias"]
    assert names(Holds(False, net=inner)) == ["w1", "bias"]
    outer = Holds(block=Holds(net=inner))
    assert names(outer) == ["block.net.weight", "block.net.bias"]
    assert (inner.path, outer.path) == ("block.net", "")


def test_training_wrappers_and_optimizers_rename_nothing():
    net = Holds(fc=nn.Dense(1, 1, has_bias=False))
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)
    assert names(step) == ["fc.weight", "global_step", "learning_rate", "moments.fc.weight"]
    Holds(optimizer=optimizer)
    assert names(net) == ["fc.weight"]


def test_shared_members_are_listed_once_under_their_home():
    dense = nn.Dense(1, 1)
    net = Holds(all=ParameterTuple([dense.bias, Parameter(1.0)]), first=dense, second=dense)
    paths = [path for path, _ in net.parameters_and_names()]
    assert paths == ["first.bias", "all.1", "first.weight"]
    assert [path for path, _ in net.cells_and_names()] == ["", "first"]
    assert net.cells() == [dense, dense]


def test_members_can_be_replaced_and_removed():
    net = Holds(a=nn.Dense(1, 1), b=nn.ReLU(), c=Parameter(1.0))
    net.a = nn.Tanh()
    assert [type(cell) for cell in net.cells()] == [nn.Tanh, nn.ReLU]
    net.c = None
    del net.b
    assert (list(net.name_cells()), names(net)) == (["a"], [])


def test_assigning_data_to_a_parameter_sets_its_value():
    net = Holds(weight=Parameter([1.0]))
    weight = net.weight
    net.weight = Tensor([2.0])
    assert net.weight is weight
    assert weight.tolist() == [2.0]


def test_frozen_parameters_are_not_trainable():
    dense = nn.Dense(1, 1)
    dense.bias.requires_grad = False
    assert [each.name for each in dense.trainable_params()] == ["weight"]
    assert [each.name for each in dense.untrainable_params()] == ["bias"]


def test_parameters_dict_refuses_to_lose_a_parameter():
    assert list(Holds(a=nn.Dense(1, 1)).parameters_dict()) == ["a.weight", "a.bias"]
    with pytest.raises(UsageError, match="two parameters are named 'weight'"):
        Holds(False, a=nn.Dense(1, 1), b=nn.Dense(1, 1)).parameters_dict()


def test_children_may_have_digits_for_names_but_not_the_cells_own():
    net = Holds()
    net.insert_child_to_cell("0", nn.Dense(1, 1))
    assert names(net) == ["0.weight", "0.bias"]
    for name in "training", "cells", "a.b":
        with pytest.raises(UsageError, match=name):
            net.insert_child_to_cell(name, nn.ReLU())


def test_a_subclass_may_use_path_and_source_for_its_own_ends(mode):
    net = Holds(inner=Holds(source=nn.ReLU(), path=nn.Identity()))
    assert net(Tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_operations_remember_their_cell_and_source():
    net = Holds(block=Holds(act=nn.Tanh()), last=nn.ReLU())
    net.block.source = "net.yaml:3"
    tanh, relu = [node.origin for node in runtime.graph_of(net, Tensor(1.0)).nodes[1:]]
    assert (tanh.cell, tanh.source, relu.cell) == ("block.act", "net.yaml:3", "last")
    assert "test_cell.py" in relu.source


def test_to_float_casts_on_use_and_ends_with_the_cell(mode):
    class Scales(nn.Cell):
        def construct(self, x, index):
            return x * self.weight, index + 1

    cell = Scales().to_float(float16)
    cell.weight = Parameter(1.0001)
    product, index = cell(Tensor(3.0), Tensor(1, int32))
    assert (product.dtype, index.dtype, cell.weight.dtype) == (float16, int32, float32)
    assert product.item() == np.float16(3) * np.float16(1.0001)
    assert (Tensor(3.0) * cell.weight).dtype == float32


def test_an_error_leaves_no_precision_behind(mode):
    with pytest.raises(UsageError, match="no construct"):
        nn.Cell().to_float(float16)(Tensor(1.0))
    assert (Tensor(1.0) * 2).dtype == float32


def test_to_float_takes_only_floats():
    with pytest.raises(UsageError, match="float dtype"):
        nn.ReLU().to_float(int32)


def test_repr_shows_the_tree():
    assert repr(Holds(a=Holds(b=Holds()))) == "Holds(\n  (a): Holds(\n    (b): Holds()\n  )\n)"


def test_call_each_makes_each_call_once_when_nothing_is_returned(mode):
    class Adds(nn.Cell):
        def construct(self, x):
            total.set_data(total + x)

    total = Parameter(0.0)
    assert Adds().call_each([(Tensor(1.0),)] * 3) == []
    assert total.item() == 3


@pytest.mark.parametrize("other", [Tensor([1.5]), np.float32([1.5]), Parameter([1.5])])
def test_call_each_takes_whatever_single_calls_take(other, mode):
    (stacked,) = nn.ReLU().call_each([(Tensor([2]),), (other,)])
    assert stacked.tolist() == [[2], [1.5]]
    assert nn.ReLU().call_each([]) == []


def test_a_parameters_data_is_read_but_not_assigned():
    weight = Parameter(1.0)
    with pytest.raises(AttributeError, match="data"):
        weight.data = Tensor(2.0)
    assert weight.data.item() == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("level", [None, "O1", "O2", "auto"])
def test_a_copy_keeps_its_precision(duplicate, level, mode):
    net = nn.SequentialCell(nn.Dense(3, 2), nn.Tanh())
    x = Tensor([[0.1, 0.2, 0.3]])
    whole = net(x).tolist()
    apply_level(net, level, "bfloat16") if level else net.to_float("bfloat16")
    assert duplicate(net)(x).tolist() == net(x).tolist() != whole
