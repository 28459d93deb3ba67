"""Put an emulated GPU in the place of NVIDIA's libraries."""

import atexit
import shutil
import tempfile
from pathlib import Path

from mstrain.backends.gpu.libraries import loader, nvrtc
from tests.backends.gpu.emulation.kernels import HostKernels
from tests.backends.gpu.emulation.libraries import CublasLtOnHost, CudnnOnHost
from tests.backends.gpu.emulation.runtime import EmulatedGpu


def install(kernels, patch, backwards=False):
    """`patch` sets a module's attribute."""
    loader.nvrtc()  # the real one, which comes from the real CuPy
    gpu = EmulatedGpu(kernels, backwards)
    gpu.cublaslt = CublasLtOnHost(gpu, loader.cublaslt())
    gpu.cudnn = CudnnOnHost(gpu, loader.cudnn())
    for name in "cupy", "cublaslt", "cudnn":
        patch(loader, name, lambda name=name: getattr(gpu, name))
    patch(nvrtc, "cubin", lambda source, architecture: source.encode())
    return gpu


def emulate_for_good():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return install(HostKernels(folder), setattr)
