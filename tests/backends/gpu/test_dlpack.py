import numpy as np
import pytest

from mstrain import Parameter, Tensor, bfloat16, context
from mstrain.backends.gpu.libraries import loader
from mstrain.backends.gpu.runtime import device
from mstrain.errors import UsageError
from tests.compiling import normal


class Foreign:
    """Another library's array, which speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_host_tensors_are_copied_both_ways():
    values = normal(3, 4)
    tensor = Tensor(Foreign(values.T))
    values[...] = 0
    assert not np.shares_memory(np.from_dlpack(tensor), tensor.array())
    np.testing.assert_array_equal(np.from_dlpack(Parameter(tensor)), normal(3, 4).T)
    assert np.shares_memory(np.from_dlpack(tensor, copy=False), tensor.array())


def test_a_foreign_array_is_cast_or_refused_like_any_other():
    assert Tensor(Foreign(np.arange(3)), bfloat16).dtype == bfloat16
    with pytest.raises(UsageError, match="complex128 is not a tensor dtype"):
        Tensor(Foreign(np.zeros(3, complex)))


def test_device_tensors_go_out_and_come_back_without_the_host(emulated):
    context.set_context(device_target="GPU")
    tensor = Tensor(normal(3, 4)).T
    assert tensor.__dlpack_device__() == (2, 0)
    with emulated.cupy.cuda.Stream(non_blocking=True):
        theirs = emulated.cupy.from_dlpack(tensor)
        back = Tensor(theirs)
    theirs._values[...] = 0
    assert emulated.counts["downloads"] == 0
    assert back.tolist() == tensor.tolist() == normal(3, 4).T.tolist()


@pytest.mark.parametrize("copy", [None, False])
@pytest.mark.parametrize("most_returned", [0, 1024])
def test_a_receiver_may_drop_an_array_that_it_has_yet_to_read(
    emulated, monkeypatch, copy, most_returned
):
    monkeypatch.setattr(device, "MOST_RETURNED", most_returned)
    context.set_context(device_target="GPU")
    cupy, ones, kept = emulated.cupy, Tensor(np.ones(8, np.float32)), []
    theirs = cupy.cuda.Stream(non_blocking=True)
    for number in range(6):
        with theirs:
            kept.append((ones * number).__dlpack__(stream=theirs.ptr, copy=copy).copy())
        assert float((ones * -1).sum()) == -8
    cupy.cuda.runtime.deviceSynchronize()
    assert [each._values.tolist() for each in kept] == [[number] * 8 for number in range(6)]
    assert (len(device.open_device()._returned) == 6) == bool(most_returned)


@pytest.mark.gpu
@pytest.mark.usefixtures("hardware")
@pytest.mark.parametrize("dtype", [np.dtype(np.float32), bfloat16], ids=str)
def test_exchange_with_cupy(dtype):
    cupy, values = loader.cupy(), normal(300, 40, dtype=dtype)
    if not hasattr(cupy, "asarray"):
        pytest.skip("the emulation has none of CuPy's arithmetic")
    context.set_context(device_target="GPU")
    theirs = cupy.asarray(values)
    doubled = Tensor(theirs[::-1].T) * 2
    theirs.fill(0)
    cupy.from_dlpack(doubled).fill(0)
    assert cupy.from_dlpack(doubled).get().tolist() == (values[::-1].T * 2).tolist()


@pytest.mark.gpu
@pytest.mark.usefixtures("hardware")
def test_exchange_with_pytorch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    context.set_context(device_target="GPU")
    theirs = torch.arange(12, device="cuda", dtype=torch.bfloat16).reshape(3, 4)
    assert torch.equal(torch.from_dlpack(Tensor(theirs.T) + 1), theirs.T + 1)
