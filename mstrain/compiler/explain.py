"""Summaries of a plan's kernels, for `explain`."""

from __future__ import annotations

from dataclasses import dataclass

from mstrain.compiler.graph.materialize import VIEWS
from mstrain.compiler.kernel import Kernel
from mstrain.compiler.lowering.winograd_transform import Transform
from mstrain.compiler.plan import Plan
from mstrain.core.dispatch import External
from mstrain.core.shapes import Shape


@dataclass(frozen=True)
class KernelSummary:
    kind: str
    shape: Shape
    """The iteration space, with the axes that a matmul sums over at the end; a call's result."""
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
        nodes = [node for node in dict.fromkeys(kernel.nodes) if node.primitive not in VIEWS]
        k_dims = kernel.matmul.attribute if kernel.matmul else ()
        space = (*kernel.extents, *(dim.extent for dim in k_dims))
        return KernelSummary(
            kind=_kind(kernel),
            shape=kernel.call.shape if kernel.call else space,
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
