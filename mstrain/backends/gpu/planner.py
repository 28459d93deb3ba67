"""Plans and explains graphs for the GPU, on a machine that may have neither one nor CuPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mstrain.backends.gpu.codegen.emit import launch_of
from mstrain.backends.gpu.libraries.calls import library_call
from mstrain.backends.gpu.runtime.executable import arena_of
from mstrain.backends.gpu.schedule.launch_grouping import grouped
from mstrain.backends.gpu.target import GpuTarget
from mstrain.compiler import Explanation, KernelSummary, Plan, make_plan
from mstrain.compiler.kernel import Kernel
from mstrain.compiler.kernels.loops import LoopKernel
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import Array
from mstrain.core.executor import Executor, Program
from mstrain.core.graph import Graph
from mstrain.core.shapes import Spec
from mstrain.errors import UsageError


class GpuPlanner:
    """Explains graphs for the GPU, and leaves all computing to the `host` executor."""

    def __init__(self, target: GpuTarget, host: Executor) -> None:
        self.target, self._host = target, host

    def run(
        self, primitive: Primitive, arrays: Sequence[Array], params: Mapping[str, Any], spec: Spec
    ) -> Array:
        return self._host.run(primitive, arrays, params, spec)

    def compile(self, graph: Graph) -> Program:
        return self._host.compile(graph)

    def explain(
        self, graph: Graph, source: bool = False, profile_inputs: Sequence[Array] | None = None
    ) -> Explanation:
        if profile_inputs is not None:
            raise UsageError("profiling runs the step, so it needs the GPU itself")
        return explanation_of(make_plan(graph, self.target), self.target, source)


def explanation_of(plan: Plan, target: GpuTarget, source: bool) -> Explanation:
    """Summarize each launch. The peak omits the libraries' workspace, which the device decides."""
    groups = grouped(plan)
    kernels = [
        replace(_summary(group, plan), source=_source(group, target) if source else None)
        for group in groups
    ]
    outside = sum(buffer.bytes for buffer in plan.external)
    return Explanation(kernels, arena_of(plan, groups).bytes + outside)


def _summary(group: Sequence[Kernel], plan: Plan) -> KernelSummary:
    members = [KernelSummary.of(kernel, plan) for kernel in group]
    if len(members) == 1:
        return members[0]
    return replace(
        members[0],
        kind=f"group of {len(members)}",
        shape=(sum(kernel.size for kernel in group),),
        ops=[op for member in members for op in member.ops],
        cells=list(dict.fromkeys(cell for member in members for cell in member.cells)),
        writes=[name for member in members for name in member.writes],
    )


def _source(group: Sequence[Kernel], target: GpuTarget) -> str | None:
    if isinstance(group[0], LoopKernel):
        return "\n".join(filter(None, (_source(x, target) for x in grouped(group[0].plan))))
    if not group[0].call:
        return launch_of(group, target.threads).source.text
    call = library_call(group[0])
    return None if call is None else f"// {call}\n"
