import numpy as np
import pytest

from mstrain import Tensor, nn
from mstrain.errors import UsageError


def scaling(factor):
    return nn.Dense(1, 1, weight_init=factor, bias_init=1.0)


def names(cell):
    return [parameter.name for parameter in cell.get_parameters()]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: [scaling(2.0), scaling(5.0)],
        lambda: [[scaling(2.0), scaling(5.0)]],
        lambda: [{"first": scaling(2.0), "second": scaling(5.0)}],
    ],
    ids=["cells", "list", "dict"],
)
def test_a_sequence_runs_its_cells_in_order(arguments, mode):
    assert nn.SequentialCell(*arguments())(Tensor([1.0])).tolist() == [16]


def test_changing_a_sequence_changes_its_result(mode):
    net, x = nn.SequentialCell(scaling(2.0)), Tensor([1.0])
    assert float(net(x)) == 3
    assert float(net.append(scaling(5.0))(x)) == 16
    net[0] = scaling(3.0)
    assert float(net(x)) == 21


def test_a_slice_shares_the_cells_and_keeps_their_names():
    net = nn.SequentialCell(nn.ReLU(), scaling(2.0), nn.ReLU())
    assert float(net[1:](Tensor([-1.0]))) == 0
    assert net[1:][0] is net[1]
    assert names(net) == ["1.weight", "1.bias"]


def test_one_cell_may_come_twice():
    shared = scaling(2.0)
    net = nn.SequentialCell(shared, shared)
    assert (len(net), float(net(Tensor([1.0]))), len(net.trainable_params())) == (2, 7, 2)


def test_cells_appended_to_an_attribute_get_its_prefix():
    net = nn.Cell()
    net.left, net.right = nn.CellList(), nn.CellList()
    for cells in net.left, net.right:
        cells.append(nn.Dense(1, 1, has_bias=False))
    assert names(net) == ["left.0.weight", "right.0.weight"]


def test_a_class_in_place_of_a_cell_is_refused():
    with pytest.raises(UsageError, match="must be a Cell"):
        nn.SequentialCell(nn.ReLU)


def test_appending_replaces_no_cell_that_has_a_number_for_a_name():
    net = nn.SequentialCell({"1": scaling(2.0)}).append(scaling(5.0))
    assert net(Tensor([1.0])).tolist() == [16]
    assert net[np.int64(1)].weight.item() == 5
