"""What works, and what is said, where there is no GPU. None of this needs NVIDIA's wheels."""

import sys

import pytest

from mstrain import Tensor, context
from mstrain.backends.gpu.libraries import loader
from mstrain.core import executor
from mstrain.errors import UsageError
from mstrain.runtime import graph_of
from mstrain.train.build.experiment import assembled
from tests.backends.gpu.configs import packaged
from tests.backends.gpu.emulation.runtime import CUDARuntimeError, EmulatedGpu


@pytest.fixture
def without_cupy(no_device_yet, monkeypatch):
    for name in "cupy", "cudnn", "cuda.pathfinder":
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.usefixtures("without_cupy")
def test_a_missing_extra_is_named_and_nothing_changes():
    on_cpu = executor.active()
    with pytest.raises(
        UsageError, match=r"^the GPU needs CuPy: .* -m pip install 'mstrain\[gpu\]'$"
    ):
        context.set_context(device_target="GPU", tf32=True)
    assert (context.get_context("device_target"), context.get_context("tf32")) == ("CPU", False)
    assert executor.active() is on_cpu


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 0, "the NVIDIA driver was not found; install version 580"),
        (35, 12040, "the NVIDIA driver is too old"),
        (100, 13000, "the NVIDIA driver sees no device"),
        (46, 13000, "CUDA error 46"),
    ],
)
@pytest.mark.usefixtures("no_device_yet")
def test_a_missing_driver_or_device_is_named(status, driver, message, monkeypatch):
    def count_devices():
        raise CUDARuntimeError(status)

    cupy = EmulatedGpu(None, False).cupy
    vars(cupy.cuda.runtime).update(getDeviceCount=count_devices, driverGetVersion=lambda: driver)
    monkeypatch.setattr(loader, "cupy", lambda: cupy)
    with pytest.raises(UsageError, match=f"^cannot use a GPU: {message}"):
        context.set_context(device_target="GPU")


def test_a_setting_must_be_a_boolean():
    with pytest.raises(UsageError, match="tf32 must be True or False, not 'no'"):
        context.set_context(tf32="no")


@pytest.mark.usefixtures("without_cupy")
def test_a_step_is_explained_with_nothing_installed():
    config = packaged("digits", "device=gpu", "amp=O2")
    with context.planning_only(), assembled(config) as experiment:
        graph = graph_of(experiment.step, *experiment.batch)
        launches = executor.active().explain(graph, source=True).kernels
        with pytest.raises(UsageError, match="needs the GPU itself"):
            executor.active().explain(graph, profile_inputs=[])
    calls = [each.source.split()[1] for each in launches if each.kind == "call"]
    assert sorted(calls) == ["cuBLASLt:"] * 3 + ["cuDNN:"] * 2
    assert all("__global__" in each.source for each in launches if each.kind != "call")
    assert max(len(each.writes) for each in launches) >= 8, "parameters are updated together"


@pytest.mark.usefixtures("without_cupy")
def test_planning_never_leaves_the_cpu_standing_in_for_the_gpu():
    with context.planning_only():
        context.set_context(device_target="GPU")
    assert context.get_context("device_target") == "CPU"
    assert Tensor(1.0) + 1 == 2
    with pytest.raises(UsageError, match="needs CuPy"):
        context.set_context(device_target="GPU")
