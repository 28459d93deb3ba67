"""A plan, compiled for a device: its launches and library calls, in order, at any addresses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, TypeAlias

from mstrain.backends.gpu.codegen.emit import launch_of
from mstrain.backends.gpu.libraries.calls import library_call
from mstrain.backends.gpu.libraries.cublaslt import ALIGNMENT
from mstrain.backends.gpu.runtime.algorithms import algorithm_for
from mstrain.backends.gpu.runtime.device import Device
from mstrain.backends.gpu.schedule.launch_grouping import grouped
from mstrain.backends.gpu.schedule.overlap import overlapped
from mstrain.backends.gpu.target import GpuTarget
from mstrain.compiler.kernel import Buffer, Kernel
from mstrain.compiler.kernels.arena import Arena
from mstrain.compiler.kernels.loops import LoopKernel
from mstrain.compiler.plan import Plan
from mstrain.core.dispatch import External

Step: TypeAlias = Callable[[Sequence[int], int], None]
"""Takes its buffers' addresses and that of the workspace."""


class Executable:
    def __init__(self, plan: Plan, device: Device, target: GpuTarget) -> None:
        self.plan = plan
        groups = grouped(plan)
        arena = arena_of(plan, groups)
        self._offsets, self._workspace_offset = arena.offsets, arena.bytes
        launches = [launch_of(group, target.threads) for group in groups if not group[0].call]
        loaded = zip(launches, device.functions([each.source for each in launches]), strict=True)
        self._steps: list[tuple[Step, list[Buffer]]] = []
        self.scratch_bytes = arena.bytes
        """The arena, and after it the libraries' workspace."""
        self.waits = False
        """Whether a step waits for a value from the device, which a CUDA graph cannot do."""
        aside = overlapped(groups)
        for index, (kernel, *_) in enumerate(groups):
            if isinstance(kernel, LoopKernel):
                loop = LoopStep(kernel, device, target)
                self.scratch_bytes = max(self.scratch_bytes, arena.bytes + loop.workspace_bytes)
                self.waits |= kernel.loop.guarded or loop.body.waits
                self._steps.append((loop, kernel.call_buffers))
            elif not kernel.call:
                launch, function = next(loaded)
                step: Step = partial(_launch, device, function, launch.blocks)
                self._steps.append((step, launch.arguments))
            elif (call := library_call(kernel)) is None:
                step = partial(_perform, device, kernel, index in aside)
                self._steps.append((step, kernel.call_buffers))
            else:
                planned = algorithm_for(device, target.tf32, target.deterministic, call)
                self.scratch_bytes = max(self.scratch_bytes, arena.bytes + planned.workspace_bytes)
                step = partial(_call, planned, _starts_of(kernel))
                self._steps.append((step, kernel.call_buffers))
        for index in set(aside.values()):
            step, buffers = self._steps[index]
            self._steps[index] = partial(_after_joining, device, step), buffers

    def bound(self, external: Sequence[int], scratch: int) -> list[Callable[[], None]]:
        """Each step, ready to start, given the addresses of the plan's external buffers."""
        addresses = {buffer: scratch + offset for buffer, offset in self._offsets.items()}
        addresses |= zip(self.plan.external, external, strict=True)
        workspace = scratch + self._workspace_offset
        return [
            partial(step, [addresses[buffer] for buffer in buffers], workspace)
            for step, buffers in self._steps
        ]


class LoopStep:
    """Launches a body's steps turn after turn. Rows are copied, as they may start unaligned."""

    def __init__(self, kernel: LoopKernel, device: Device, target: GpuTarget) -> None:
        self.body = Executable(kernel.plan, device, target)
        self._device, self._loop, self._bindings = device, kernel.loop, kernel.bindings
        self._rows = Arena([[each.inner for each in self._bindings if each.per_turn]], ALIGNMENT)
        self.workspace_bytes = self._rows.bytes + self.body.scratch_bytes

    def __call__(self, addresses: Sequence[int], workspace: int) -> None:
        device, plan = self._device, self.body.plan
        bound = list(zip(self._bindings, addresses, strict=True))
        places = {binding.inner: address for binding, address in bound}
        places |= {buffer: workspace + offset for buffer, offset in self._rows.offsets.items()}
        steps = self.body.bound([places[x] for x in plan.external], workspace + self._rows.bytes)
        moving = [(x, address + x.offset) for x, address in bound if x.per_turn]
        for turn in islice(count(), self._loop.length):
            if self._loop.guarded and not device.download(addresses[0], 1)()[0]:
                return
            rows = [(x.inner, start + turn * x.per_turn) for x, start in moving]
            for buffer, row in rows:
                if buffer in plan.inputs:
                    device.copy(places[buffer], row, buffer.bytes)
            for step in steps:
                step()
            for buffer, row in rows:
                if buffer not in plan.inputs:
                    device.copy(row, places[buffer], buffer.bytes)


def arena_of(plan: Plan, groups: Sequence[Sequence[Kernel]]) -> Arena:
    external = set(plan.external)
    uses = [
        dict.fromkeys(each for kernel in group for each in kernel.arguments if each not in external)
        for group in groups
    ]
    for start, end in overlapped(groups).items():
        uses[end] |= uses[start]
    return Arena(uses, ALIGNMENT)


def _launch(device: Device, function: Any, blocks: int, addresses: Sequence[int], _: int) -> None:
    device.launch(function, blocks, addresses)


def _starts_of(call: Kernel) -> list[int]:
    """In bytes, within each of the call's buffers."""
    last = call.body[-1]
    operands = *(call.body[index] for index in last.args), last
    return [each.attribute.offset * each.dtype.itemsize for each in operands]


def _call(algorithm: Step, starts: Sequence[int], addresses: Sequence[int], workspace: int) -> None:
    algorithm([at + start for at, start in zip(addresses, starts, strict=True)], workspace)


def _after_joining(device: Device, step: Step, addresses: Sequence[int], workspace: int) -> None:
    device.join()
    step(addresses, workspace)


def _perform(device: Device, kernel: Kernel, aside: bool, addresses: Sequence[int], _: int) -> None:
    node = kernel.nodes[-1]
    assert isinstance(node.primitive, External)
    views = [
        device.view(address, (buffer.size,), buffer.dtype, (1,), None)
        for address, buffer in zip(addresses, kernel.call_buffers, strict=True)
    ]
    with device.fork() if aside else device.stream:
        node.primitive.perform(*views, **node.params)
