"""The GPU back end: kernels emitted as CUDA, cuBLASLt and cuDNN, replayed as one CUDA graph."""

from mstrain.backends.gpu.executor import GpuExecutor
from mstrain.backends.gpu.planner import GpuPlanner
from mstrain.backends.gpu.runtime.device import open_device
from mstrain.backends.gpu.target import GpuTarget

__all__ = ["GpuExecutor", "GpuPlanner", "GpuTarget", "open_device"]
