"""Layers without parameters: the identity, reshapes and dropout."""

from typing import Any, Self

from mstrain import ops
from mstrain.core import Tensor, register
from mstrain.core.shapes import axis_of, with_size
from mstrain.errors import UsageError
from mstrain.nn.cell import Cell
from mstrain.ops.arguments import accepting, fraction
from mstrain.ops.sampling import dropout_along

__all__ = ["DropPath", "Dropout", "Dropout2d", "Flatten", "Identity", "Unflatten"]


@register
class Identity(Cell):
    """Returns its input."""

    def construct(self, x: Tensor) -> Tensor:
        return x


@register
class Flatten(Cell):
    """Merges a run of axes into one: by default all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def construct(self, x: Tensor) -> Tensor:
        return ops.flatten(x, start_dim=self.start_dim, end_dim=self.end_dim)


@register
class Unflatten(Cell):
    """Splits one axis into several, of which one size may be -1."""

    def __init__(self, axis: int, unflattened_size: tuple[int, ...]) -> None:
        super().__init__()
        self.axis, self.unflattened_size = axis, tuple(unflattened_size)

    def construct(self, x: Tensor) -> Tensor:
        return x.reshape(with_size(x.shape, axis_of(self.axis, x.ndim), *self.unflattened_size))


@register
class Dropout(Cell):
    """In training, zeroes each element with probability p and scales up the others.

    `p` goes by keyword, because MindSpore reads a positional value as the share to keep.
    """

    def __new__(cls, *shares: Any, **settings: Any) -> Self:
        if (shares or "keep_prob" in settings) and cls.__init__ is Dropout.__init__:
            raise UsageError("write Dropout(p=...) with the share to drop, which is 1 - keep_prob")
        return super().__new__(cls)

    @accepting(dtype=Any)
    def __init__(self, *, p: float = 0.5) -> None:
        super().__init__()
        self.p = fraction("p", p)

    def construct(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p, self.training)

    def extend_repr(self) -> str:
        return f"p={self.p}"


@register
class DropPath(Cell):
    """Stochastic depth: in training, zeroes whole samples with probability p (Huang et al., 2016).

    The others are scaled up. Put it at the end of a residual branch.
    """

    def __init__(self, p: float = 0.1) -> None:
        super().__init__()
        self.p = fraction("p", p)

    def construct(self, x: Tensor) -> Tensor:
        return dropout_along(x, 1, self.p, self.training)


class Dropout2d(DropPath):
    """In training, zeroes whole channels with probability p and scales up the others."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)

    def construct(self, x: Tensor) -> Tensor:
        return ops.dropout2d(x, self.p, self.training)
