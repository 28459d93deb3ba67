"""The algorithms that the libraries choose on a device."""

from __future__ import annotations

from functools import cache
from typing import TypeAlias

import numpy as np

from mstrain.backends.gpu.libraries import loader
from mstrain.backends.gpu.libraries.attention import Attention, PlannedAttention
from mstrain.backends.gpu.libraries.calls import LibraryCall
from mstrain.backends.gpu.libraries.convolution import PlannedConvolution
from mstrain.backends.gpu.libraries.cublaslt import Matmul, PlannedBatches
from mstrain.backends.gpu.libraries.cudnn import PlannedGraph
from mstrain.backends.gpu.runtime.device import Device
from mstrain.errors import RunError

Algorithm: TypeAlias = PlannedBatches | PlannedGraph


@cache
def algorithm_for(device: Device, tf32: bool, deterministic: bool, call: LibraryCall) -> Algorithm:
    if isinstance(call, Matmul):
        return PlannedBatches(device.cublaslt, call, tf32)
    if isinstance(call, Attention):
        return PlannedAttention(loader.cudnn(), call, deterministic, handle=device.cudnn_handle)
    return PlannedConvolution(loader.cudnn(), call, tf32, deterministic, handle=device.cudnn_handle)


@cache
def is_offered(device: Device, tf32: bool, deterministic: bool, call: LibraryCall) -> bool:
    try:
        algorithm = algorithm_for(device, tf32, deterministic, call)
    except RunError:
        return False
    return not (isinstance(call, Matmul) and call.relu) or _keeps_nan(device, call, algorithm)


def _keeps_nan(device: Device, matmul: Matmul, algorithm: Algorithm) -> bool:
    """cuBLASLt does not say what its ReLU makes of NaN. A zero would hide that a run diverged."""
    dtype, m = matmul.dtype, matmul.m
    with device.busy:
        left, right, bias, result = (device.allocate(n * dtype.itemsize) for n in matmul.sizes)
        workspace = device.allocate(algorithm.workspace_bytes)
        device.upload([(bias.ptr, np.full(m, np.nan, dtype))])
        algorithm([left.ptr, right.ptr, bias.ptr, result.ptr], workspace.ptr)
        arrival = device.download(result.ptr, m * dtype.itemsize)
    return bool(np.isnan(arrival().view(dtype)).all())
