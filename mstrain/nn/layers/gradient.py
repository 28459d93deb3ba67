"""A network's input gradient as a layer, for training through a derivative."""

from mstrain import ops
from mstrain.core import Tensor, register
from mstrain.core.dtypes import FLOATS
from mstrain.errors import ShapeError
from mstrain.nn.cell import Cell

__all__ = ["InputGradient"]


@register
class InputGradient(Cell):
    """The gradient of the sum of a network's outputs with respect to its first input."""

    def __init__(self, network: Cell) -> None:
        super().__init__()
        self.network = network

    def construct(self, x: Tensor, *others: Tensor) -> Tensor:
        if x.dtype not in FLOATS:
            raise ShapeError(f"InputGradient takes a float input; {x.dtype} has no gradient")
        gradient: Tensor = ops.grad(self.network)(x, *others)
        return gradient
