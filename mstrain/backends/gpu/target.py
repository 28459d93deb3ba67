"""The GPU as the compiler sees it. A device is only asked which library calls it offers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mstrain.backends.gpu.libraries import convolution, cublaslt
from mstrain.backends.gpu.libraries.attention import FusedAttention
from mstrain.backends.gpu.libraries.calls import Offered
from mstrain.backends.gpu.rewrites import padding
from mstrain.backends.gpu.rewrites.attention import backward, forward
from mstrain.backends.gpu.rewrites.epilogues import with_epilogues
from mstrain.backends.gpu.schedule.thread_mapping import useful_parts
from mstrain.compiler.graph.rewrite import Rule
from mstrain.compiler.kernel import Buffer, Kernel
from mstrain.compiler.kernels.split_reduction import part_count, split_reduction
from mstrain.core import primitives as p
from mstrain.core.attention import attention, attention_grad
from mstrain.core.control.loop import Loop
from mstrain.core.dispatch import Primitive
from mstrain.core.graph import Graph, Node
from mstrain.core.shapes import Order, ceil_div, row_major

FUSED: dict[Primitive, Rule] = {attention: forward, attention_grad: backward}


@dataclass(frozen=True)
class GpuTarget:
    tf32: bool = False
    """Whether float32 matmuls may round their operands to 10 bits, to use tensor cores."""
    deterministic: bool = True
    threads: int = 1 << 18
    """The number of threads that keeps a large device busy: an H100 holds 270,336 at once."""
    filter_order: Order = convolution.CHANNELS_LAST
    offered: Offered = lambda _: True
    skips_rows = False

    def row_padding(self, row_bytes: int) -> int:
        return padding.row_padding(row_bytes)

    def expansion(self, compound: Primitive) -> Rule | None:
        return partial(FUSED[compound], self.offered) if compound in FUSED else None

    def decomposition(self, primitive: Primitive) -> Rule | None:
        return padding.padded_product if primitive is p.contract else None

    def with_loops_prepared(self, graph: Graph) -> Graph:
        return graph

    def for_body(self, loop: Loop) -> GpuTarget:
        return self

    def library_orders(self, node: Node, given: Sequence[Order]) -> tuple[Order, ...] | None:
        if node.primitive in convolution.PASSES:
            return (convolution.order_for(node.dtype, self.tf32),) * 3
        if isinstance(node.primitive, FusedAttention):
            return tuple(row_major(len(each.shape)) for each in (*node.inputs, node))
        return cublaslt.orders(node, given) if node.primitive is p.contract else None

    def chained(self, kernels: list[Kernel], updates: Collection[Buffer]) -> list[Kernel]:
        return with_epilogues(kernels, updates, self.offered)

    def schedule(self, kernel: Kernel) -> list[Kernel]:
        """Split long reductions into parts. `ThreadMapping` decides the rest."""
        parts, blocks = useful_parts(kernel, self.threads), list(kernel.extents)
        for axis, extent in enumerate(kernel.extents):
            if kernel.reduced[axis]:
                blocks[axis] = ceil_div(extent, parts)
                parts //= ceil_div(extent, blocks[axis])
        kernel = replace(kernel, blocks=tuple(blocks))
        if part_count(kernel) == 1:
            return [kernel]
        first, total = split_reduction(kernel)
        return [first, *self.schedule(total)]
