"""Emit one thread's work: find its points, loop over them, and reduce across its group."""

from __future__ import annotations

from collections.abc import Sequence

from mstrain.backends.gpu.codegen import scalar_ops
from mstrain.backends.gpu.codegen.builder import Builder, all_of, linear
from mstrain.backends.gpu.codegen.instructions import InstructionEmitter
from mstrain.backends.gpu.codegen.int_ranges import reach
from mstrain.backends.gpu.schedule.thread_mapping import BLOCK, WARP, ThreadMapping
from mstrain.compiler.kernel import COMBINING, EFFECTS, Access, Kernel, identity_of
from mstrain.core.dtypes import widened
from mstrain.core.shapes import ceil_div

WHOLE_WARP = "0xffffffffu"
UNROLLED_TERMS = 4
"""A long loop over cheap terms starts this many loads before it waits for the first."""
CHEAP = 48


class LoopNest:
    """The body of a function of the kernel's arguments, `block`, and `shared` memory.

    Terms are combined in an order that depends on the kernel alone, so runs repeat exactly.
    """

    def __init__(self, kernel: Kernel, threads: ThreadMapping) -> None:
        self.kernel, self.threads = kernel, threads
        self.builder = Builder()
        self.points = InstructionEmitter(self.builder, kernel, threads.lanes)
        self.shared_bytes = 0
        wide = self._largest_position() >= 2**30
        self._signed, self._unsigned = (
            ("long long", "unsigned long long") if wide else ("int", "unsigned")
        )
        self._live = self._find_point()
        if kernel.accumulates:
            self._scatter(*kernel.pass_schedule[0].effects)
            return
        for reductions, effects in kernel.pass_schedule:
            self._pass(reductions, effects)
        self._finish(kernel.outer_effects)

    def _largest_position(self) -> int:
        largest = self.kernel.size
        for op, _, args, access in self.kernel.body:
            if isinstance(access, Access):
                shifts = [self.points.spans[arg] for arg in args[op in EFFECTS :]]
                moved = sum(shift.magnitude for shift in shifts if shift.is_narrow)
                largest = max(largest, reach(self.kernel, access) + moved)
        return largest

    def _find_point(self) -> str:
        """Set the parallel indices. Return the condition under which this thread owns them."""
        threads, let = self.threads, self.builder.let
        tile = f"block % {threads.tiles}" if threads.parts > 1 else "block"
        let("int", "part", f"block / {threads.tiles}" if threads.parts > 1 else "0")
        group, member = "threadIdx.x", "0"
        if threads.group_size > 1 and threads.in_rows:
            group, member = (
                f"threadIdx.x / {threads.group_size}",
                f"threadIdx.x % {threads.group_size}",
            )
        elif threads.group_size > 1:
            group, member = f"threadIdx.x % {threads.groups}", f"threadIdx.x / {threads.groups}"
        let("unsigned", "member", member)
        point = let(
            self._unsigned, "point", f"({self._unsigned})({tile}) * {threads.groups} + {group}"
        )
        live = ""
        if threads.points % threads.groups and threads.group_size == 1:
            self.builder.do(f"if (point >= {threads.points}) return")
        elif threads.points % threads.groups:  # the others must still come to shuffles and barriers
            live = let("bool", "live", f"point < {threads.points}")
            point = let(self._unsigned, "nearest", f"live ? point : {threads.points - 1}")
        self._unravel(point, reduced=False)
        return live

    def _unravel(self, number: str, reduced: bool) -> None:
        """Set the positions along the parallel or the reduced axes, from a count of vectors."""
        axes = [axis for axis, flag in enumerate(self.kernel.reduced) if flag == reduced]
        inside = 1
        for axis in reversed(axes):
            lanes = self.threads.lanes if axis == len(self.kernel.extents) - 1 else 1
            count = ceil_div(self.kernel.extents[axis], lanes)
            steps = number + f" / {inside}" * (inside > 1) + f" % {count}" * (axis != axes[0])
            self.builder.let(self._signed, f"i{axis}", linear(0, (steps, lanes)))
            inside *= count

    def _pass(self, reductions: Sequence[int], effects: Sequence[int]) -> None:
        """Emit one pass over this thread's share of the terms."""
        kernel, threads, builder, points = self.kernel, self.threads, self.builder, self.points
        terms = [kernel.body[index].args[0] for index in reductions]
        points.hoist([n for n in points.needed([*terms, *effects]) if not kernel.is_inner(n)])
        totals = {index: points.variable(index, f"v{index}") for index in reductions}
        for index, total in totals.items():
            op, dtype, _, _ = kernel.body[index]
            with points.each_lane(points.per_lane[index]):
                builder.do(f"{total} = {scalar_ops.literal(identity_of(op, dtype), dtype)}")
        step = threads.group_size * threads.parts
        if threads.terms > 4 * UNROLLED_TERMS * step:
            builder.line(f"#pragma unroll {UNROLLED_TERMS if kernel.cost <= CHEAP else 1}")
        start = f"{self._unsigned} n = part * {threads.group_size} + member"
        more = all_of(self._live, f"n < {threads.terms}")
        with builder.block(f"for ({start}; {more}; n += {step})"):
            self._unravel("n", reduced=True)
            with points.evaluated(terms, effects):
                for (index, total), term in zip(totals.items(), terms, strict=True):
                    self._combine(index, total, points.values[term])
        for index, total in totals.items():
            self._pool(index, total)
        points.values |= totals

    def _combine(self, index: int, total: str, term: str) -> None:
        op, dtype, _, _ = self.kernel.body[index]
        combined = scalar_ops.operation(COMBINING[op], dtype, total, term)
        self.builder.do(f"{total} = {combined}")

    def _pool(self, index: int, total: str) -> None:
        """Reduce across the group: by shuffles within a warp, then through shared memory."""
        threads, builder, dtype = self.threads, self.builder, self.kernel.body[index].dtype
        c_type, per_lane = scalar_ops.register_type(dtype), self.points.per_lane[index]
        width = threads.spacing * threads.group_size
        if threads.spacing < min(width, WARP):
            with self.points.each_lane(per_lane):
                builder.line("#pragma unroll")
                gaps = f"int gap = {threads.spacing}; gap < {min(width, WARP)}; gap *= 2"
                with builder.block(f"for ({gaps})"):
                    other = f"__shfl_xor_sync({WHOLE_WARP}, {total}, gap)"
                    self._combine(index, total, builder.let(c_type, "other", other))
        gap = max(threads.spacing, WARP)
        if gap < width:
            lanes = threads.lanes if per_lane else 1
            self.shared_bytes = max(self.shared_bytes, BLOCK * lanes * widened(dtype).itemsize)
            slots = f"(({c_type}*)shared{f' + lane * {BLOCK}' * per_lane})"
            first = f"(threadIdx.x & ~{width - gap}u)"
            with self.points.each_lane(per_lane):
                builder.do(f"{slots}[threadIdx.x] = {total}")
            builder.do("__syncthreads()")
            with self.points.each_lane(per_lane):
                builder.do(f"{total} = {slots}[{first}]")
                with builder.loop("warp", width // gap - 1, unrolled=True):
                    other = f"{slots}[{first} + (warp + 1) * {gap}]"
                    self._combine(index, total, builder.let(c_type, "other", other))
            builder.do("__syncthreads()")
        if widened(dtype) != dtype:
            with self.points.each_lane(per_lane):
                builder.do(f"{total} = {scalar_ops.rounded(total, dtype)}")

    def _finish(self, effects: Sequence[int]) -> None:
        """Perform the effects that occur once for each point of the parallel axes."""
        if not effects:
            return
        in_group = self.threads.group_size > 1
        written = {self.kernel.body[index].attribute.buffer for index in effects}
        if in_group and not written.isdisjoint(self.kernel.reads):
            self.builder.do("__syncthreads()")  # the rest of the group may yet read the old value
        with self.builder.when(self._live, "member == 0" * in_group):
            self.points.perform(effects)

    def _scatter(self, effect: int) -> None:
        """Each warp owns some of the rows, and adds their updates in order, without atomics.

        Its threads look at one index each, and then all work on those that the warp owns.
        """
        threads, builder, points = self.threads, self.builder, self.points
        shifts, terms = self.kernel.body[effect].args[1:], threads.terms
        with builder.block(f"for ({self._unsigned} start = 0; start < {terms}; start += {WARP})"):
            builder.do("bool owned = false")
            seen = builder.let(self._unsigned, "seen", f"start + threadIdx.x % {WARP}")
            with builder.when(f"{seen} < {terms}"):
                self._unravel(seen, reduced=True)
                with points.evaluated(shifts):
                    row = "0"
                    for shift in shifts:
                        low, _, step = points.spans[shift]
                        row = f"({points.values[shift]} - {low}) / {max(step, 1)}"
                    owner = f"{row} % {threads.group_size * threads.parts}"
                    builder.do(f"owned = {owner} == part * {threads.group_size} + member")
            votes = f"unsigned votes = __ballot_sync({WHOLE_WARP}, owned)"
            more = all_of(self._live, "votes")
            with builder.block(f"for ({votes}; {more}; votes &= votes - 1)"):
                self._unravel(builder.let(self._unsigned, "n", "start + __ffs(votes) - 1"), True)
                points.perform([effect])
