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


class Points:
    """Argument n is `an`, the position along axis n is `in`, and instruction n gives `vn`."""

    def __init__(self, builder: Builder, kernel: Kernel, lanes: int) -> None:
        self.builder, self.kernel, self.lanes = builder, kernel, lanes
        self.spans = spans_of(kernel)
        self.values: dict[int, str] = {}
        """What the open blocks have computed."""
        self.per_lane: list[bool] = []
        for op, _, args, attribute in kernel.body:
            differs = op == "product" or any(self.per_lane[arg] for arg in args)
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

    def variable(self, place: int, name: str) -> str:
        """Declare room for an instruction's value in all its lanes."""
        if self.per_lane[place]:
            self.builder.do(f"{self._type(place)} {name}[{self.lanes}]")
            return f"{name}[lane]"
        self.builder.do(f"{self._type(place)} {name}")
        return name

    def needed(self, roots: Iterable[int]) -> list[int]:
        """The values that must still be computed for these instructions, in order."""
        body, needed = self.kernel.body, set(roots)
        for place in reversed(range(len(body))):
            if place in needed and place not in self.values:
                needed.update(body[place].args)
        return [n for n in sorted(needed - set(self.values)) if body[n].op not in _NO_VALUE]

    def hoist(self, places: Sequence[int]) -> None:
        """Compute values that stay known for the rest of the open block."""
        varying = self._prepare(places)
        names = {place: self.variable(place, f"v{place}") for place in varying}
        with self.each_lane(bool(varying)):
            for place, name in names.items():
                self.builder.do(f"{name} = {self._value(place)}")
                self.values[place] = name

    @contextmanager
    def evaluated(self, places: Sequence[int], effects: Sequence[int] = ()) -> Iterator[None]:
        """Yield with these values known, in each lane. Then perform the effects.

        Every load comes before the first store, so a kernel may overwrite its own input.
        """
        with self.scope():
            varying = self._prepare(self.needed([*places, *effects]))
            packed = [place for place in effects if self._is_packed(place)]
            for place in packed:
                self.builder.do(f"{self._pack_type(place)} p{place}")
            with self.each_lane(bool(places) or any(self.per_lane[place] for place in effects)):
                for place in varying:
                    self._define(place)
                yield
                for place in effects:
                    self._perform(place)
            for place in packed:
                self.builder.do(f"*({self._pack_type(place)}*)&{self._element(place)} = p{place}")

    def perform(self, effects: Sequence[int]) -> None:
        with self.evaluated((), effects):
            pass

    def _prepare(self, places: Sequence[int]) -> list[int]:
        """Compute what all lanes share, and load whole vectors. Returns what is left to do."""
        for place in places:
            if not self.per_lane[place]:
                self._define(place)
            elif self._is_packed(place):
                pack = self._pack_type(place)
                self.builder.let(pack, f"p{place}", f"*(const {pack}*)&{self._element(place)}")
        return [place for place in places if self.per_lane[place]]

    def _define(self, place: int) -> None:
        instruction = self.kernel.body[place]
        if instruction.op == "constant":
            dtype = int32 if self.spans[place].is_narrow else instruction.dtype
            self.values[place] = scalar_ops.literal(instruction.number, dtype)
        else:
            self.values[place] = self.builder.let(
                self._type(place), f"v{place}", self._value(place)
            )

    def _value(self, place: int) -> str:
        op, dtype, args, attribute = self.kernel.body[place]
        match op:
            case "part":
                return "part"
            case "index":
                return self._position(attribute, self.per_lane[place])
            case "load":
                return scalar_ops.from_memory(self._lane(place), dtype)
            case "product":
                return scalar_ops.rounded(self._product(place), dtype)
            case "quotient":
                unsigned = "(unsigned)" * self.spans[args[0]].is_narrow
                return f"{unsigned}{self.values[args[0]]} / {attribute}"
        narrow = self.spans[place].is_narrow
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

    def _product(self, place: int) -> str:
        """One thread sums all the terms. Long sums of floats go to cuBLASLt instead."""
        _, dtype, operands, depths = self.kernel.body[place]
        builder, c_type, total = self.builder, self._type(place), f"sum{place}"
        builder.do(f"{c_type} {total} = 0")
        with ExitStack() as loops:
            loops.enter_context(builder.block(""))
            counters = [
                loops.enter_context(builder.loop(f"d{n}", depth.extent))
                for n, depth in enumerate(depths)
            ]
            for side, operand in zip(("left", "right"), operands, strict=True):
                access = self.kernel.body[operand].attribute
                strides = (getattr(depth, side) for depth in depths)
                moves = zip((f"(long long){name}" for name in counters), strides, strict=True)
                at = self._position(access, self.per_lane[place], *moves)
                builder.let(c_type, side, scalar_ops.from_memory(f"a{access.buffer}[{at}]", dtype))
            term = builder.let(c_type, "term", scalar_ops.operation("mul", dtype, "left", "right"))
            builder.do(f"{total} = {scalar_ops.operation('add', dtype, total, term)}")
        return total

    def _perform(self, place: int) -> None:
        op, dtype, args, _ = self.kernel.body[place]
        target, value = self._lane(place), self.values[args[0]]
        if op == "accumulate":
            value = scalar_ops.operation("add", dtype, scalar_ops.from_memory(target, dtype), value)
        self.builder.do(f"{target} = {scalar_ops.to_memory(value, dtype)}")

    def _lane(self, place: int) -> str:
        """The present lane's element of a load or a store."""
        if self._is_packed(place):
            return f"p{place}.lane[lane]"
        return self._element(place, self.per_lane[place])

    def _element(self, place: int, in_lane: bool = False) -> str:
        access = self.kernel.body[place].attribute
        shifts = ((self.values[shift], 1) for shift in self._shifts(place))
        return f"a{access.buffer}[{self._position(access, in_lane, *shifts)}]"

    def _position(self, access: Access, in_lane: bool, *more: tuple[str, int]) -> str:
        names = [f"i{axis}" for axis in range(len(access.strides))]
        if in_lane:
            names[-1] = f"({names[-1]} + lane)"
        return linear(access.offset, *zip(names, access.strides, strict=True), *more)

    def _shifts(self, place: int) -> tuple[int, ...]:
        op, _, args, _ = self.kernel.body[place]
        return args[1:] if op in EFFECTS else args

    def _is_packed(self, place: int) -> bool:
        op, _, _, access = self.kernel.body[place]
        return (
            op in ("load", "store")
            and self.per_lane[place]
            and alignment(access) >= self.lanes
            and all(
                not self.per_lane[shift] and self.spans[shift].step % self.lanes == 0
                for shift in self._shifts(place)
            )
        )

    def _pack_type(self, place: int) -> str:
        return f"Pack<{scalar_ops.TYPES[self.kernel.body[place].dtype]}, {self.lanes}>"

    def _type(self, place: int) -> str:
        dtype = self.kernel.body[place].dtype
        narrow = dtype == int64 and self.spans[place].is_narrow
        return scalar_ops.register_type(int32 if narrow else dtype)


_NO_VALUE = EFFECTS | {"operand"}
