"""Emit a kernel's instructions at the point where a thread stands, a vector of lanes at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from mstrain.backends.gpu.codegen import scalar_ops
from mstrain.backends.gpu.codegen.builder import Builder, linear
from mstrain.backends.gpu.codegen.int_ranges import spans_of
from mstrain.backends.gpu.schedule.thread_mapping import alignment
from mstrain.compiler.kernel import EFFECTS, EXACT, REDUCTIONS, Access, Kernel
from mstrain.core.dtypes import bool_, int32, int64

PACK = (
    "template <typename T, int N>\n"
    "struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T lane[N]; };"
)
"""Copying one of these is a single load or store."""


class InstructionEmitter:
    """Emits instructions. Argument n is named `an`, the index on axis n `in`, and value n `vn`."""

    def __init__(self, builder: Builder, kernel: Kernel, lanes: int) -> None:
        self.builder, self.kernel, self.lanes = builder, kernel, lanes
        self.spans = spans_of(kernel)
        self.values: dict[int, str] = {}
        """What the open blocks have computed."""
        self.per_lane: list[bool] = []
        for op, _, args, attribute in kernel.body:
            differs = op == "matmul" or any(self.per_lane[arg] for arg in args)
            if op in REDUCTIONS:
                differs = not kernel.reduced[-1]
            elif isinstance(attribute, Access) and attribute.strides[-1]:
                differs = True
            self.per_lane.append(differs and lanes > 1)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed within is forgotten afterwards."""
        outer = dict(self.values)
        yield
        self.values = outer

    @contextmanager
    def each_lane(self, wanted: bool) -> Iterator[None]:
        if wanted and self.lanes > 1:
            with self.builder.loop("lane", self.lanes, unrolled=True):
                yield
        else:
            yield

    @contextmanager
    def _each_live_lane(self, wanted: bool) -> Iterator[None]:
        """Leave out the lanes beyond a row's end. Loading them was safe, as vectors are aligned."""
        with self.each_lane(wanted), self.builder.when(self._inside("lane") * wanted):
            yield

    def _inside(self, lane: str) -> str:
        """The condition that the lane lies within its row, or nothing if all lanes do."""
        *outer, width = self.kernel.extents
        return f"i{len(outer)} + {lane} < {width}" if width % self.lanes else ""

    def variable(self, index: int, name: str) -> str:
        """Declare room for an instruction's value in all its lanes."""
        if self.per_lane[index]:
            self.builder.do(f"{self._type(index)} {name}[{self.lanes}]")
            return f"{name}[lane]"
        self.builder.do(f"{self._type(index)} {name}")
        return name

    def needed(self, roots: Iterable[int]) -> list[int]:
        """The values that must still be computed for these instructions, in order."""
        body, needed = self.kernel.body, self.kernel.needed(roots, self.values)
        return [n for n in needed if n not in self.values and body[n].op not in _NO_VALUE]

    def hoist(self, indices: Sequence[int]) -> None:
        """Compute values that stay known for the rest of the open block."""
        varying = self._prepare(indices)
        names = {index: self.variable(index, f"v{index}") for index in varying}
        with self._each_live_lane(bool(varying)):
            for index, name in names.items():
                self.builder.do(f"{name} = {self._value(index)}")
                self.values[index] = name

    @contextmanager
    def evaluated(self, indices: Sequence[int], effects: Sequence[int] = ()) -> Iterator[None]:
        """Yield with these values known, in each lane. Then perform the effects.

        Every load comes before the first store, so a kernel may overwrite its own input.
        """
        with self.scope():
            varying = self._prepare(self.needed([*indices, *effects]))
            packed = [index for index in effects if self._is_packed(index)]
            for index in packed:
                self.builder.do(f"{self._pack_type(index)} p{index}")
            in_lanes = bool(indices) or any(self.per_lane[index] for index in effects)
            with self._each_live_lane(in_lanes):
                for index in varying:
                    self._define(index)
                yield
                for index in effects:
                    self._perform(index)
            if packed:
                self._store(packed)

    def _store(self, packed: Sequence[int]) -> None:
        """Store whole vectors, or at a row's end the lanes that lie within it."""
        is_whole = self._inside(str(self.lanes - 1))
        with self.builder.when(is_whole):
            for index in packed:
                self.builder.do(f"*({self._pack_type(index)}*)&{self._element(index)} = p{index}")
        if is_whole:
            with self.builder.block("else"), self._each_live_lane(True):
                for index in packed:
                    self.builder.do(f"{self._element(index, in_lane=True)} = {self._lane(index)}")

    def perform(self, effects: Sequence[int]) -> None:
        with self.evaluated((), effects):
            pass

    def _prepare(self, indices: Sequence[int]) -> list[int]:
        """Compute what all lanes share, and load whole vectors. Returns what is left to do."""
        for index in indices:
            if not self.per_lane[index]:
                self._define(index)
            elif self._is_packed(index):
                pack = self._pack_type(index)
                self.builder.let(pack, f"p{index}", f"*(const {pack}*)&{self._element(index)}")
        return [index for index in indices if self.per_lane[index]]

    def _define(self, index: int) -> None:
        instruction = self.kernel.body[index]
        if instruction.op == "constant":
            dtype = int32 if self.spans[index].is_narrow else instruction.dtype
            self.values[index] = scalar_ops.literal(instruction.number, dtype)
        else:
            self.values[index] = self.builder.let(
                self._type(index), f"v{index}", self._value(index)
            )

    def _value(self, index: int) -> str:
        op, dtype, args, attribute = self.kernel.body[index]
        match op:
            case "part":
                return "part"
            case "index":
                return self._position(attribute, self.per_lane[index])
            case "load":
                return scalar_ops.from_memory(self._lane(index), dtype)
            case "matmul":
                return scalar_ops.rounded(self._matmul(index), dtype)
            case "quotient":
                unsigned = "(unsigned)" * self.spans[args[0]].is_narrow
                return f"{unsigned}{self.values[args[0]]} / {attribute}"
        narrow = self.spans[index].is_narrow
        operands = [
            f"((long long){self.values[arg]})"
            if self.spans[arg].is_narrow and not narrow and dtype != bool_
            else self.values[arg]
            for arg in args
        ]
        if op == "cast":
            value = scalar_ops.cast(operands[0], self.kernel.body[args[0]].dtype, dtype)
        else:
            value = scalar_ops.operation(op, dtype, *operands, in_range=narrow)
        return value if op in EXACT else scalar_ops.rounded(value, dtype)

    def _matmul(self, index: int) -> str:
        """One thread sums all the terms. Long sums of floats go to cuBLASLt instead."""
        _, dtype, operands, k_dims = self.kernel.body[index]
        builder, c_type, total = self.builder, self._type(index), f"sum{index}"
        builder.do(f"{c_type} {total} = 0")
        with ExitStack() as loops:
            loops.enter_context(builder.block(""))
            counters = [
                loops.enter_context(builder.loop(f"d{n}", dim.extent))
                for n, dim in enumerate(k_dims)
            ]
            for side, operand in zip(("left", "right"), operands, strict=True):
                access = self.kernel.body[operand].attribute
                strides = (getattr(dim, side) for dim in k_dims)
                moves = zip((f"(long long){name}" for name in counters), strides, strict=True)
                at = self._position(access, self.per_lane[index], *moves)
                builder.let(c_type, side, scalar_ops.from_memory(f"a{access.buffer}[{at}]", dtype))
            term = builder.let(c_type, "term", scalar_ops.operation("mul", dtype, "left", "right"))
            builder.do(f"{total} = {scalar_ops.operation('add', dtype, total, term)}")
        return total

    def _perform(self, index: int) -> None:
        op, dtype, args, _ = self.kernel.body[index]
        target, value = self._lane(index), self.values[args[0]]
        if op == "accumulate":
            value = scalar_ops.operation("add", dtype, scalar_ops.from_memory(target, dtype), value)
        self.builder.do(f"{target} = {scalar_ops.to_memory(value, dtype)}")

    def _lane(self, index: int) -> str:
        """The present lane's element of a load or a store."""
        if self._is_packed(index):
            return f"p{index}.lane[lane]"
        return self._element(index, self.per_lane[index])

    def _element(self, index: int, in_lane: bool = False) -> str:
        access = self.kernel.body[index].attribute
        shifts = ((self.values[shift], 1) for shift in self._shifts(index))
        return f"a{access.buffer}[{self._position(access, in_lane, *shifts)}]"

    def _position(self, access: Access, in_lane: bool, *more: tuple[str, int]) -> str:
        names = [f"i{axis}" for axis in range(len(access.strides))]
        if in_lane:
            names[-1] = f"({names[-1]} + lane)"
        return linear(access.offset, *zip(names, access.strides, strict=True), *more)

    def _shifts(self, index: int) -> tuple[int, ...]:
        op, _, args, _ = self.kernel.body[index]
        return args[1:] if op in EFFECTS else args

    def _is_packed(self, index: int) -> bool:
        op, _, _, access = self.kernel.body[index]
        return (
            op in ("load", "store")
            and self.per_lane[index]
            and alignment(access) >= self.lanes
            and all(
                not self.per_lane[shift] and self.spans[shift].step % self.lanes == 0
                for shift in self._shifts(index)
            )
        )

    def _pack_type(self, index: int) -> str:
        return f"Pack<{scalar_ops.TYPES[self.kernel.body[index].dtype]}, {self.lanes}>"

    def _type(self, index: int) -> str:
        dtype = self.kernel.body[index].dtype
        narrow = dtype == int64 and self.spans[index].is_narrow
        return scalar_ops.register_type(int32 if narrow else dtype)


_NO_VALUE = EFFECTS | {"operand"}
