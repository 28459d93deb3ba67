"""Let cuBLASLt add a product's bias and apply its ReLU, where that saves a pass over the result.

A bias that a larger kernel adds in passing, as one with a GELU or a residual does, costs nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from mstrain.backends.gpu.libraries.calls import Offered, library_call
from mstrain.backends.gpu.libraries.cublaslt import Matmul
from mstrain.compiler.kernel import Buffer, Instruction, Kernel
from mstrain.core.dtypes import float64


def with_epilogues(
    kernels: list[Kernel], updates: Collection[Buffer], offered: Offered
) -> list[Kernel]:
    readers = Counter(buffer for kernel in kernels for buffer in kernel.reads)
    writers = Counter(buffer for kernel in kernels for buffer in kernel.writes)
    products = {
        kernel.writes[0]: kernel
        for kernel in kernels
        if isinstance(library_call(kernel), Matmul) and readers[kernel.writes[0]] == 1
    }
    result, replaced = [], set()
    for kernel in kernels:
        for buffer in () if kernel.call or any(kernel.reduced) else kernel.writes:
            if buffer in updates or writers[buffer] > 1:
                continue
            if (found := _fused(kernel, buffer, products)) is None:
                continue
            product, call = found
            rest = _without_store(kernel, buffer)
            if product.writes[0] not in rest.reads and offered(Matmul.of(call)):
                replaced.add(product)
                result.append(call)
                kernel = rest
        if kernel.writes:
            result.append(kernel)
    return [kernel for kernel in result if kernel not in replaced]


def _without_store(kernel: Kernel, buffer: Buffer) -> Kernel:
    return kernel.pruned(lambda effect: effect.attribute.buffer is not buffer)


def _fused(
    kernel: Kernel, buffer: Buffer, products: Mapping[Buffer, Kernel]
) -> tuple[Kernel, Kernel] | None:
    """If the kernel fills the buffer with an epilogue, return the product without and with it."""
    body = kernel.body
    stores = [each for each in kernel.instructions({"store"}) if each.attribute.buffer is buffer]
    if len(stores) != 1 or len(stores[0].args) > 1 or buffer.size != kernel.size:
        return None
    value, written = body[stores[0].args[0]], stores[0].attribute
    relu = value.op == "relu"
    total = body[value.args[0]] if relu else value
    terms = [body[arg] for arg in total.args]
    if total.op != "add" or any(term.op != "load" or term.args for term in terms):
        return None
    bias, source = sorted((term.attribute for term in terms), key=lambda at: at.buffer.size)
    if source.buffer not in products or source._replace(buffer=buffer) != written:
        return None
    product = products[source.buffer]
    matmul, along_rows = Matmul.of(product), (0,) * (len(kernel.extents) - 1) + (1,)
    if (
        (matmul.batch, matmul.m, source.buffer.size) != (1, kernel.extents[-1], buffer.size)
        or (bias.offset, bias.strides, written.strides[-1]) != (0, along_rows, 1)
        or matmul.dtype == float64
    ):
        return None
    *operands, call = product.body
    instructions = (
        *operands,
        Instruction("operand", total.dtype, (), bias._replace(strides=(1,))),
        call._replace(
            args=(*call.args, len(operands)), attribute=call.attribute._replace(buffer=buffer)
        ),
    )
    node = product.nodes[-1]
    node = replace(node, params={**node.params, "relu": relu})
    return product, replace(product, body=instructions, nodes=(node,))
