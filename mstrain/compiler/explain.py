"""Summaries of a plan's kernels, for `explain`."""

from __future__ import annotations

from dataclasses import dataclass

from mstrain.compiler.graph.materialize import VIEWS
from mstrain.compiler.kernel import Kernel
from mstrain.compiler.kernels.loops import LoopKernel
from mstrain.compiler.lowering.winograd_transform import Transform
from mstrain.compiler.plan import Plan
from mstrain.core.dispatch import External
from mstrain.core.shapes import Shape


@dataclass(frozen=True)
class KernelSummary:
    kind: str
    shape: Shape
    """The iteration space, with the axes that a matmul sums over at the end.

    For a call it is the result's shape, and for a loop the most turns.
    """
    ops: list[str]
    cells: list[str]
    writes: list[str]
    """The names of the variables that the kernel updates."""
    source: str | None = None
    milliseconds: float | None = None
    chain: int | None = None
    """Kernels with the same number form a chain, which runs one slice of the batch at a time."""

    @staticmethod
    def of(kernel: Kernel, plan: Plan) -> KernelSummary:
        members = kernel.leaves() if isinstance(kernel, LoopKernel) else [kernel]
        computed = dict.fromkeys(node for member in members for node in member.nodes)
        nodes = [node for node in computed if node.primitive not in VIEWS]
        k_dims = kernel.matmul.attribute if kernel.matmul else ()
        space = (*kernel.extents, *(dim.extent for dim in k_dims))
        if isinstance(kernel, LoopKernel):
            space = () if kernel.loop.length is None else (kernel.loop.length,)
        elif kernel.call:
            space = kernel.call.shape
        return KernelSummary(
            kind=_kind(kernel),
            shape=space,
            ops=[str(node.primitive) for node in nodes] or ["copy"],
            cells=list(dict.fromkeys(node.origin.cell for node in nodes if node.origin.cell)),
            writes=[
                variable.name
                for variable, placed in plan.variables.items()
                if placed.buffer in kernel.writes
            ],
        )


@dataclass(frozen=True)
class Explanation:
    kernels: list[KernelSummary]
    peak_bytes: int
    """The arena, the variables, the constants, one batch and its outputs."""


def _kind(kernel: Kernel) -> str:
    if isinstance(kernel, LoopKernel):
        return "branch" if kernel.loop.guarded and kernel.loop.length == 1 else "loop"
    if kernel.routine:
        return "tiled"
    if kernel.call:
        return "collective" if isinstance(kernel.call.primitive, External) else "call"
    if kernel.matmul:
        return "matmul"
    if kernel.accumulates:
        return "scatter"
    if any(isinstance(node.primitive, Transform) for node in kernel.nodes):
        return "transform"
    return "reduction" if any(kernel.reduced) else "elementwise"
