"""Cells and parameters in lists, tuples and dicts belong to their cell."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

import mstrain as ms
from mstrain import Parameter, Tensor, amp, float16, nn, ops
from mstrain.nn.members import detach_plain_containers
from tests.nn.test_cell import Holds, names


def dense():
    return nn.Dense(1, 1, "ones", has_bias=False)


class Stack(nn.Cell):
    def __init__(self, *layers):
        super().__init__()
        self.layers = []
        self.layers.extend(layers)

    def construct(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_items_are_named_by_their_paths_in_the_order_of_assignment():
    inner = Holds(items={"a": [dense(), (Parameter(1.0, "w"),)], 3: Parameter(1.0)}, last=dense())
    net = Holds(inner=inner)
    inner.items["a"].append(Holds(deep=[dense()]))
    paths = ["items.a.0.weight", "items.a.1.0", "items.a.2.deep.0.weight", "items.3", "last.weight"]
    assert sorted(names(net)) == sorted(f"inner.{path}" for path in paths)
    assert list(inner.name_cells()) == ["items.a.0", "items.a.2", "last"]
    outer = Holds(net=copy.deepcopy(net))
    assert sorted(names(outer)) == sorted(f"net.inner.{path}" for path in paths)


def test_a_list_that_refers_to_a_sibling_or_a_parent_renames_nothing():
    net = Holds(head=Holds(fc=dense()), body=dense())
    net.head.others = [net, net.body, net.body.weight]
    net.head.others.append(net.head.others)
    assert names(net.head) == ["body.weight", "head.fc.weight"]
    assert list(net.parameters_dict()) == ["body.weight", "head.fc.weight"]
    assert [path for path, _ in net.cells_and_names()] == ["", "head", "head.fc", "body"]
    net.head.set_train()
    assert not net.training
    assert "head" in repr(net)


def test_the_train_flag_reaches_a_dropout(mode):
    net, x = Stack(nn.Dropout(p=0.9)), ops.ones((4000,))
    assert net(x).asnumpy().all()
    assert np.mean(net.set_train()(x).asnumpy() == 0) == pytest.approx(0.9, abs=0.02)


def test_precision_reaches_an_item():
    net = Stack(dense())
    amp.auto_mixed_precision(net, "O3")
    assert net.layers[0](ops.ones((1, 1))).dtype == float16


def test_items_are_trained_and_saved(mode, tmp_path):
    net, x = Stack(dense(), dense()), ops.ones((1, 1))
    nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.5))(x)
    ms.save_checkpoint(net, str(tmp_path / "net.ckpt"))
    other = Stack(dense(), dense())
    ms.load_param_into_net(other, ms.load_checkpoint(str(tmp_path / "net.ckpt")))
    assert other(x).item() == 0.25


def test_a_graph_follows_the_members_and_not_other_items(graph_mode):
    class Penalty(nn.Cell):
        def construct(self, x):
            return x + sum(weight.sum() for weight in self.trainable_params())

    net, x = Penalty(), Tensor(0.0)
    net.weights, net.history = [], []
    assert net(x).item() == 0
    net.weights.append(Parameter(2.0))
    assert net(x).item() == 2
    net.history.append(1.5)
    assert (net(x).item(), net.graph_cache.builds) == (2, 2)


def test_a_sequential_cell_does_not_run_its_other_lists():
    net = nn.SequentialCell(dense())
    net.spare = [nn.Dense(5, 5)]
    assert (len(net), net(ops.ones((1, 1))).item(), len(net.trainable_params())) == (1, 1, 3)


def test_another_object_keeps_a_cell_out():
    assert names(Holds(outside=SimpleNamespace(teacher=dense()))) == []


def test_detaching_leaves_only_attributes():
    net = Holds(inner=Stack(dense(), nn.Dropout()), fc=dense())
    net.inner.layers.append(net.fc)
    assert detach_plain_containers(net) == [net.inner.layers[0].weight]
    assert names(net.set_train()) == ["fc.weight"]
    assert not net.inner.layers[1].training
