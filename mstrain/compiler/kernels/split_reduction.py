"""Split a sum among parts that run in any order, and combine them in a fixed one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from math import prod

from mstrain.compiler.kernel import (
    EFFECTS,
    REDUCTIONS,
    Access,
    Axis,
    Body,
    Buffer,
    Instruction,
    Kernel,
)
from mstrain.core.dtypes import DType, int64, widened
from mstrain.core.shapes import Shape, dense_strides, row_major


@dataclass(frozen=True)
class Halves:
    """A kernel cut after its reductions, or after its product."""

    head: Kernel
    """Stores the totals, unrounded, and does what else needs none of them."""
    tail: Kernel
    totals: dict[Buffer, str]
    """For each, the reduction that combines parts of it."""

    @staticmethod
    def of(kernel: Kernel, ops: Collection[str]) -> Halves:
        summed = kernel.reduced if "product" not in ops else (False,) * len(kernel.extents)
        head, tail, totals = Body(kernel.body), Body(), {}

        def from_memory(instruction: Instruction) -> int | None:
            if instruction.op not in ops:
                return None
            return tail.cast(
                tail.add("load", next(dtypes), attribute=next(homes)), instruction.dtype
            )

        accesses = []
        for op, dtype, args, attribute in kernel.instructions(ops):
            accesses.append(home_of_totals(kernel, summed, dtype))
            total = head.add(op, widened(dtype), *args, attribute=attribute)
            head.add("store", widened(dtype), total, attribute=accesses[-1])
            totals[accesses[-1].buffer] = op if op in REDUCTIONS else "reduce_sum"
        homes, dtypes = iter(accesses), (buffer.dtype for buffer in totals)
        tail.extend(kernel.body, from_memory)
        late = {
            effect.attribute.buffer
            for place, effect in enumerate(kernel.body)
            if effect.op in EFFECTS and not (any(summed) and kernel.is_inner(place))
        }
        reduced = summed if "product" in ops else kernel.reduced
        return Halves(
            replace(kernel, reduced=reduced, body=tuple(head.instructions)).pruned(
                lambda effect: effect.attribute.buffer not in late
            ),
            replace(kernel, extents=_kept(kernel, summed), body=tuple(tail.instructions), blocks=())
            .pruned(lambda effect: effect.attribute.buffer in late)
            .coalesced(),
            totals,
        )

    def in_parts(
        self, head: Kernel, parts: int, store: Callable[[Body, int, Access, str], int]
    ) -> list[Kernel]:
        """A form of the head that makes `parts` of each total, and the kernels that finish.

        `store` gets a part's value, the place of part 0 and the reduction, and adds the effect.
        """
        partials = {total: Buffer(parts * total.size, total.dtype) for total in self.totals}
        body = Body()

        def store_part(effect: Instruction) -> int | None:
            if effect.op != "store" or (total := effect.attribute.buffer) not in partials:
                return None
            home = effect.attribute._replace(buffer=partials[total])
            return store(body, effect.args[0], home, self.totals[total])

        body.extend(head.body, store_part)
        head = replace(head, body=tuple(body.instructions))
        if parts == 1:
            return [head, self.tail.with_buffers(partials)]
        if not any(self.tail.reduced):
            return [head, self._gathering(self.tail, partials, parts)]
        ((total, _),) = partials.items()  # a product's; one kernel cannot reduce in two ways
        copy = replace(Kernel.copy(total, total), nodes=self.tail.nodes, age=self.tail.age)
        return [head, self._gathering(copy, partials, parts), self.tail]

    def _gathering(self, kernel: Kernel, partials: dict[Buffer, Buffer], parts: int) -> Kernel:
        """The kernel, combining the parts of each total where it loaded the total."""
        axes = [Axis(n, False, axis) for axis, n in enumerate(kernel.extents)]
        kernel, body = kernel.reshaped([Axis(parts, True, None), *axes]), Body()

        def gather(load: Instruction) -> int | None:
            if load.op != "load" or (total := load.attribute.buffer) not in partials:
                return None
            access = Access(partials[total], 0, (total.size, *load.attribute.strides[1:]))
            part = body.add("load", load.dtype, attribute=access)
            return body.add(self.totals[total], load.dtype, part)

        body.extend(kernel.body, gather)
        return replace(kernel, body=tuple(body.instructions)).coalesced()


def home_of_totals(kernel: Kernel, summed: Sequence[bool], dtype: DType) -> Access:
    """A new buffer with an unrounded total for each point along the axes that are not summed."""
    kept = _kept(kernel, summed)
    dense = dense_strides(kept, row_major(len(kept)))
    strides = tuple(0 if flag else step for step, flag in zip(dense, summed, strict=True))
    return Access(Buffer(prod(kept), widened(dtype)), 0, strides)


def _kept(kernel: Kernel, summed: Sequence[bool]) -> Shape:
    return tuple(1 if flag else n for n, flag in zip(kernel.extents, summed, strict=True))


def part_count(kernel: Kernel) -> int:
    """How many of the kernel's blocks share each of its reductions."""
    axes = zip(kernel.extents, kernel.blocks, kernel.reduced, strict=True)
    return prod(-(-extent // block) for extent, block, reduced in axes if reduced)


def split_reduction(kernel: Kernel) -> tuple[Kernel, Kernel]:
    """A kernel whose blocks each store their part, and one that finishes what needs the totals."""
    assert kernel.passes == 1
    halves, parts = Halves.of(kernel, REDUCTIONS), part_count(kernel)

    def store(body: Body, value: int, home: Access, _: str) -> int:
        size = body.constant(home.buffer.size // parts, int64)
        shift = body.add("mul", int64, body.add("part", int64), size)
        return body.add("store", home.buffer.dtype, value, shift, attribute=home)

    head, tail = halves.in_parts(halves.head, parts, store)
    return head, tail
