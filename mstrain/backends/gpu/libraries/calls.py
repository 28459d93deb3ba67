"""The work that the libraries do, as values that can be compared and printed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from mstrain.backends.gpu.libraries.attention import Attention, FusedAttention
from mstrain.backends.gpu.libraries.convolution import PASSES, Convolution
from mstrain.backends.gpu.libraries.cublaslt import Matmul
from mstrain.compiler.kernel import Kernel
from mstrain.core import primitives as p

LibraryCall: TypeAlias = Matmul | Convolution | Attention
Offered: TypeAlias = Callable[[LibraryCall], bool]
"""Says whether the device's libraries have an algorithm for a call that we could do without."""


def library_call(kernel: Kernel) -> LibraryCall | None:
    """None for a kernel that we emit, a loop, and an external operation."""
    if (node := kernel.call) is None:
        return None
    if isinstance(node.primitive, FusedAttention):
        call: Attention = node.params["call"]
        return call
    if node.primitive in PASSES:
        return Convolution.of(kernel)
    return Matmul.of(kernel) if node.primitive is p.contract else None
