"""Remove the barriers of recomputation, once they have kept the kernels apart and in order."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mstrain.compiler.kernel import Buffer, Kernel
from mstrain.core.control.recomputation import barrier


def without_barriers(kernels: Sequence[Kernel], updated: Collection[Buffer]) -> list[Kernel]:
    """A barrier's readers read its input, or a copy if that is one of the `updated` buffers."""
    renamed: dict[Buffer, Buffer] = {}
    kept = []
    for kernel in kernels:
        kernel = kernel.with_buffers(renamed)
        if kernel.call is None or kernel.call.primitive is not barrier:
            kept.append(kernel)
            continue
        source, _, result = kernel.call_buffers
        if source in updated:
            kept.append(Kernel.copy(source, result))
        else:
            renamed[result] = source
    return kept
