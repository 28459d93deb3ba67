"""Layers that look vectors up in a learned table."""

from typing import Any

from mstrain import ops
from mstrain.core import Parameter, Tensor, register
from mstrain.core.shapes import Spec
from mstrain.errors import ShapeError, UsageError
from mstrain.nn.cell import Cell
from mstrain.nn.initializers import Init, initializer
from mstrain.nn.layers.shape_inference import size_along
from mstrain.ops.arguments import count, require_axes

__all__ = ["Embedding", "PositionEmbedding"]


@register
class Embedding(Cell):
    """A learned vector for each integer id. An id outside the vocabulary gives NaN.

    The vector of `padding_idx` starts as zeros.
    """

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        *,
        embedding_table: Init = "normal",
        padding_idx: int | None = None,
    ) -> None:
        super().__init__()
        self.vocab_size = count("vocab_size", vocab_size)
        self.embedding_size = count("embedding_size", embedding_size)
        table = initializer(embedding_table, (vocab_size, embedding_size))
        if padding_idx is not None:
            if count("padding_idx", padding_idx, least=0) >= vocab_size:
                raise UsageError(f"padding_idx {padding_idx} is not below vocab_size {vocab_size}")
            values = table.asnumpy()
            values[padding_idx] = 0
            table = Tensor.wrap(values)
        self.embedding_table = Parameter(table)

    def construct(self, ids: Tensor) -> Tensor:
        vectors = ops.embedding(ids, self.embedding_table)
        vectors.is_feature = True
        return vectors

    def extend_repr(self) -> str:
        return f"{self.vocab_size}, {self.embedding_size}"


@register
class PositionEmbedding(Cell):
    """Adds a learned vector for each time step to (batch, time, features)."""

    def __init__(
        self, max_length: int, embedding_size: int, *, embedding_table: Init = "normal"
    ) -> None:
        super().__init__()
        shape = count("max_length", max_length), count("embedding_size", embedding_size)
        self.embedding_table = Parameter(initializer(embedding_table, shape))

    @classmethod
    def infer_arguments(cls, *input_specs: Spec) -> dict[str, Any]:
        length, features = (size_along(axis, cls, input_specs[0]) for axis in (1, -1))
        return {"max_length": length, "embedding_size": features}

    def construct(self, x: Tensor) -> Tensor:
        require_axes("PositionEmbedding", x, "batch", "time", "features")
        length, features = self.embedding_table.shape
        if x.shape[1] > length or x.shape[2] != features:
            raise ShapeError(
                f"PositionEmbedding takes up to {length} steps of {features} features,"
                f" not shape {x.shape}"
            )
        return x + self.embedding_table[: x.shape[1]]
