"""Emitting ONNX nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from mstrain.core.dtypes import FLOATS, INTEGERS, Array, DType, int64, widened
from mstrain.interchange.onnx.symbolic_batch import Size, Sizes, line_of

Argument: TypeAlias = "str | Array | Sequence[Size]"
"""A value's name, a constant, or a vector of int64 that may depend on the batch size."""


class Value(NamedTuple):
    name: str
    shape: Sizes
    dtype: DType
    """As traced. The model holds it in `carrier(dtype)`."""

    def number(self, value: float) -> Array:
        """A constant that can be combined with this value."""
        return np.array(value, carrier(self.dtype))


def carrier(dtype: DType) -> DType:
    """Runtimes have few operators for narrow types, so those travel in wide ones."""
    return int64 if dtype in INTEGERS else widened(dtype) if dtype in FLOATS else dtype


class Writer:
    def __init__(self, reserved: Sequence[str], batched_input: str) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.cell = ""
        """What the next nodes are named after."""
        self._taken, self._counts = set(reserved), Counter[str]()
        self._batched_input = batched_input
        self._vectors: dict[Sizes, str] = {}

    def __call__(self, operator: str, *arguments: Argument, **attributes: Any) -> str:
        """Add a node, and return the name of its result."""
        inputs = [self._name_of(argument) for argument in arguments]
        name = self.fresh(f"{self.cell}/{operator}")
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def several(
        self, operator: str, count: int, *arguments: Argument, **attributes: Any
    ) -> list[str]:
        """Add a node with that many results, and return their names."""
        names = [self(operator, *arguments, **attributes)]
        names += [self.fresh(names[0]) for _ in range(1, count)]
        self.nodes[-1].output.extend(names[1:])
        return names

    @contextmanager
    def subgraph(self) -> Iterator[list[NodeProto]]:
        """Collect the nodes that the block adds. No later node may use their results."""
        outer = self.nodes, self._vectors
        self.nodes, self._vectors = [], dict(self._vectors)
        yield self.nodes
        self.nodes, self._vectors = outer

    def constant(self, array: Array, name: str = "") -> str:
        name = self.fresh(name or "constant")
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def cast(self, value: Argument, dtype: DType) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def scalar(self, size: Size) -> str:
        return self("Squeeze", [size])

    def reshape(self, value: str, shape: Sequence[Size]) -> str:
        if 0 in shape:
            return self("Reshape", value, shape, allowzero=1)
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        return self("Reshape", value, sizes if sizes.count(-1) == 1 else shape)

    def transpose(self, value: str, axes: Sequence[int]) -> str:
        return value if list(axes) == sorted(axes) else self("Transpose", value, perm=list(axes))

    def _name_of(self, argument: Argument) -> str:
        if isinstance(argument, str):
            return argument
        if isinstance(argument, np.ndarray):
            return self.constant(argument)
        if (sizes := tuple(argument)) not in self._vectors:
            slopes, offsets = np.array([*map(line_of, sizes)], int64).reshape(-1, 2).T
            if slopes.any():
                batch = self("Shape", self._batched_input, end=1)
                self._vectors[sizes] = self("Add", self("Mul", slopes, batch), offsets)
            else:
                self._vectors[sizes] = self.constant(offsets)
        return self._vectors[sizes]

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
