"""The one point through which every primitive operation passes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from mstrain.core import executor
from mstrain.core.dtypes import FLOATS, Array, DType, float32, promote, promote_with_number
from mstrain.core.scope import scope
from mstrain.core.shapes import Order, Shape, Spec
from mstrain.core.sharding_rules import Labels, Part
from mstrain.core.tensor import Operand, Tensor
from mstrain.errors import ShapeError


class Primitive(ABC):
    """An operation that back ends implement. Tensors are positional, all else is by keyword."""

    by_name: ClassVar[dict[str, Primitive]] = {}
    """The primitives for which every back end has kernels."""
    has_kernels: ClassVar[bool] = True

    def __init__(self, name: str) -> None:
        self.name = name
        if self.has_kernels:
            Primitive.by_name[name] = self

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def infer(self, *inputs: Any, **params: Any) -> Spec:
        """The result's shape and dtype. Raises ShapeError if the inputs do not fit."""

    @abstractmethod
    def reference(self, *arrays: Any, **params: Any) -> Array:
        """The result in plain NumPy. The executor converts it to the inferred dtype."""

    def gradient(self, *position_grad_result_inputs: Any, **params: Any) -> Tensor | None:
        """The gradient for the input at `position`, given the result's; None where it is zero.

        Rules call only primitives, so they can themselves be traced and differentiated.
        """
        return None

    def labels(self, result: Shape, /, *inputs: Shape, **params: Any) -> Labels:
        """Along which axes the work can be shared among devices. By default, along none."""
        return Labels([(None,) * len(shape) for shape in inputs], (None,) * len(result))

    def on_part(self, part: Part, /, *inputs: Tensor, **params: Any) -> Tensor:
        """One device's part of the result, from its parts of the inputs and the whole's params."""
        return self.apply(inputs, (params | {"shape": part.shape}) if "shape" in params else params)

    def __call__(self, *inputs: Operand, **params: Any) -> Tensor:
        return self.apply(tuple(map(as_tensor, inputs)), params)

    def apply(self, inputs: tuple[Tensor, ...], params: dict[str, Any]) -> Tensor:
        """Execute or trace the primitive on exactly these inputs, and tell the tapes."""
        try:
            spec = self.infer(*inputs, **params)
        except ShapeError as error:
            raise ShapeError(f"{self.name}: {error}") from None
        if scope.trace is None:
            arrays = [tensor.resident() for tensor in inputs]
            result = Tensor.wrap(executor.active().run(self, arrays, params, spec))
        else:
            result = scope.trace.append(self, inputs, params, spec)
        for tape in scope.tapes:
            tape.record(self, inputs, params, result)
        return result


class External(Primitive):
    """An operation that Python carries out between kernels, such as a collective."""

    has_kernels = False

    def orders(self, given: Sequence[Order], **params: Any) -> tuple[Order, ...]:
        """The dense layouts of the inputs and then the result, given those the inputs come in."""
        return (*given, given[0])

    @abstractmethod
    def perform(self, *inputs_then_result: Array, **params: Any) -> None:
        """Fill the last array from the others. All are flat, and on the program's device."""


def as_tensor(value: Operand) -> Tensor:
    """An immutable tensor: a parameter gives its present value."""
    return value.value() if isinstance(value, Tensor) else Tensor(value)


def as_float(tensor: Tensor) -> Tensor:
    """Whole numbers and booleans as float32, for a formula in which they would wrap around."""
    return tensor if tensor.dtype in FLOATS else tensor.astype(float32)


def cast_for(operation: str, tensor: Tensor) -> Tensor:
    """The tensor in the precision that the enclosing cell asks of this operation."""
    if scope.precision is None or tensor.dtype not in FLOATS:
        return tensor
    return tensor.astype(scope.precision(operation) or tensor.dtype)


def promoted(operation: str, *operands: Operand) -> tuple[Tensor, ...]:
    """The operands as tensors of one dtype, in the enclosing cell's precision."""
    values: list[Any] = []
    numbers, dtypes = [], set()
    for operand in operands:
        if isinstance(operand, (int, float)):
            numbers.append(operand)
        else:
            operand = cast_for(operation, as_tensor(operand))
            dtypes.add(operand.dtype)
        values.append(operand)
    if len(dtypes) == 1 and not numbers:  # the usual case
        return tuple(values)
    tensors = [value.dtype for value in values if isinstance(value, Tensor)]
    dtype = reduce(promote, tensors) if tensors else Tensor(values[0]).dtype
    dtype = reduce(promote_with_number, numbers, dtype)
    return tuple([x.astype(dtype) if isinstance(x, Tensor) else _number(x, dtype) for x in values])


@np.errstate(over="ignore")
def _number(value: float, dtype: DType) -> Tensor:
    return Tensor.wrap(np.array(value, dtype))
