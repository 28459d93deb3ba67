"""Cells that join the branches of a network."""

from functools import reduce

from mstrain import ops
from mstrain.core import Tensor, register
from mstrain.errors import UsageError
from mstrain.nn.cell import Cell

__all__ = ["Add", "Concat", "Mul"]


@register
class Add(Cell):
    """The sum of its inputs, which broadcast."""

    def construct(self, *branches: Tensor) -> Tensor:
        return ops.addn(_several(self, branches))


@register
class Mul(Cell):
    """The elementwise product of its inputs, which broadcast."""

    def construct(self, *branches: Tensor) -> Tensor:
        return reduce(ops.mul, _several(self, branches))


@register
class Concat(Cell):
    """Its inputs side by side along an axis: by default the channels."""

    def __init__(self, axis: int = 1) -> None:
        super().__init__()
        self.axis = axis

    def construct(self, *branches: Tensor) -> Tensor:
        return ops.concat(_several(self, branches), self.axis)


def _several(cell: Cell, branches: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if len(branches) < 2:
        raise UsageError(
            f"{type(cell).__name__} joins two or more inputs but got {len(branches)};"
            " in a config, name them under `inputs`"
        )
    return branches
