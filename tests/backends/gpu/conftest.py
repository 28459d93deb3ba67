"""A test that takes `gpu` runs on emulated GPUs, in both thread orders, and on a real one."""

import os
import shutil
from functools import cache, partial

import pytest

from mstrain import context
from mstrain.backends.gpu import GpuExecutor, GpuTarget, open_device
from mstrain.backends.gpu.libraries import loader
from mstrain.backends.gpu.runtime import algorithms
from mstrain.errors import UsageError
from tests.backends.gpu.emulation.install import install
from tests.backends.gpu.emulation.kernels import HostKernels


@pytest.fixture(scope="session")
def wheels():
    """NVIDIA's libraries, of which much works with no GPU."""
    try:
        loader.nvrtc(), loader.cublaslt(), loader.cudnn(), loader.include_folder()
    except UsageError:
        pytest.skip("needs NVIDIA's wheels, about 1 GB: pip install -e '.[gpu-test]'")


@pytest.fixture(scope="session")
def host_kernels(wheels, tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("running CUDA sources on the host needs g++")
    return HostKernels(tmp_path_factory.mktemp("cuda"))


def forget_devices():
    context.set_context(device_target="CPU")
    for remembered in open_device, context._gpu, algorithms.algorithm_for, algorithms.is_offered:
        remembered.cache_clear()


@pytest.fixture
def no_device_yet():
    forget_devices()
    yield
    forget_devices()


@pytest.fixture
def emulate(host_kernels, no_device_yet, monkeypatch):
    """Puts an emulated GPU in the place of the libraries, and returns it."""
    return partial(install, host_kernels, monkeypatch.setattr)


@pytest.fixture
def emulated(emulate):
    return emulate()


@pytest.fixture
def hardware(request):
    if os.environ.get("MSTRAIN_EMULATE_GPU"):  # to rehearse benchmarks/gpu_check.py
        request.getfixturevalue("emulated")
    try:
        open_device()
    except UsageError as error:
        if request.config.getoption("markexpr") == "gpu":
            raise  # asked for by name, these tests must not pass by being skipped
        pytest.skip(str(error))


@pytest.fixture(params=["forwards", "backwards", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Makes executors. One for few threads gives small tensors the schedules of large ones."""
    if request.param == "real":
        request.getfixturevalue("hardware")
    else:
        request.getfixturevalue("emulate")(backwards=request.param == "backwards")
    return cache(lambda **settings: GpuExecutor(open_device(), GpuTarget(**settings)))
