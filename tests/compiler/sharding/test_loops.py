import pytest

from mstrain import nn
from tests.compiler.sharding.simulation import assert_sharded_equals_whole, kinds
from tests.compiling import normal
from tests.loop_cases import ARRAYS, CASES, with_gradients

DATA = {"parallel_mode": "data_parallel", "tolerance": 1e-4}


@pytest.mark.parametrize("devices", [4, 8])
@pytest.mark.parametrize("name", CASES)
def test_uneven_and_empty_parts(name, devices):
    function = with_gradients(lambda h, xs, w: CASES[name](xs.swapaxes(0, 1), h, w))
    arrays = ARRAYS[1], ARRAYS[0].swapaxes(0, 1), ARRAYS[2]
    assert_sharded_equals_whole(function, *arrays, device_num=devices, **DATA)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_exchange_only_their_gradients(layer):
    net = layer(4, 3, 2, batch_first=True, dropout=0.2, bidirectional=True, output="last")
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
    arrays = normal(7, 5, 4), normal(7, 6)
    shares = assert_sharded_equals_whole(step.set_train(), *arrays, device_num=2, **DATA)
    assert kinds(shares[0]) == ["AllReduce"]
