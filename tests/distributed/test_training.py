"""Real processes, each of which compares itself with one device."""

import pytest

from mstrain.distributed import JobExit, launch
from tests.distributed.ranks import COMMAND

pytest.importorskip("mpi4py")


def test_five_optimizers_train_a_weight_in_halves_on_four_ranks(capfd):
    assert launch([*COMMAND, "halved"], 4) == JobExit(0)
    assert capfd.readouterr().out == "five optimizers agree\n"


def test_random_strategies_on_four_ranks(capfd):
    assert launch([*COMMAND, "drawn", "11"], 4) == JobExit(0)
    assert capfd.readouterr().out == "they agree\n"


@pytest.mark.parametrize(("ranks", "batches"), [(2, "7 7 7"), (3, "8 2 8")])
def test_batch_norm_and_dropout_on_uneven_and_empty_parts(ranks, batches, capfd):
    assert launch([*COMMAND, "convolutional", *batches.split()], ranks) == JobExit(0)
    assert capfd.readouterr().out == "21 rows agree\n"


def test_ranks_that_disagree_are_told_so(capfd):
    assert launch([*COMMAND, "mistakes"], 2) == JobExit(0)
    inputs, weights, order, result = capfd.readouterr().out.splitlines()
    assert inputs.startswith("input 0 differs between ranks")
    assert weights.startswith("parameter 'weight' differs between ranks")
    assert "rank 0 reads 'weight' while rank 1 runs graph" in order
    assert result == "[3.0, 7.0]"
