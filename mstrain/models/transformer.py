"""A small decoder-only language model in the manner of GPT-2 (Radford et al., 2019)."""

from math import sqrt
from typing import Annotated, Any

from annotated_types import Le

from mstrain import ops
from mstrain.core import Tensor, register
from mstrain.core.dtypes import INTEGERS
from mstrain.core.shapes import Spec
from mstrain.errors import ShapeError
from mstrain.models.cache import Past
from mstrain.nn.cell import Cell
from mstrain.nn.initializers import Normal
from mstrain.nn.layers import (
    Dense,
    Dropout,
    Embedding,
    LayerNorm,
    MultiheadAttention,
    PositionEmbedding,
    SequentialCell,
)
from mstrain.ops.arguments import count

SIGMA = 0.02
EPSILON = 1e-5


class Block(Cell):
    """Causal attention, then a perceptron, each normalized first and added to its input."""

    def __init__(self, width: int, heads: int, dropout: float, depth: int) -> None:
        super().__init__()
        self.norm1 = LayerNorm(width, epsilon=EPSILON)
        self.attention = MultiheadAttention(width, heads, dropout, batch_first=True, causal=True)
        self.norm2 = LayerNorm(width, epsilon=EPSILON)
        self.fc1 = Dense(width, 4 * width, Normal(SIGMA), "zeros", activation="gelu")
        # The sum of all blocks' contributions then starts with the same size at any depth.
        self.fc2 = Dense(4 * width, width, Normal(SIGMA / sqrt(2 * depth)), "zeros")
        self.dropout = Dropout(p=dropout)

    def construct(self, x: Tensor, past: Past | None = None) -> Any:
        y, attention = self.norm1(x), self.attention
        if past is None:
            y = attention(y)
        else:
            y = attention.out_proj(past.attend(*attention.project(y, y, y)).flatten(start_dim=2))
        x = x + self.dropout(y)
        return x + self.dropout(self.fc2(self.fc1(self.norm2(x))))


@register("gpt")
class GPT(Cell):
    """From (batch, time) token ids to (batch, time, num_classes) logits for each next token."""

    def __init__(
        self,
        num_classes: int,
        context: int = 64,
        embed_dim: int = 128,
        depth: Annotated[int, Le(1000)] = 4,
        num_heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        vocabulary, width = count("num_classes", num_classes), count("embed_dim", embed_dim)
        self.num_heads = num_heads
        self.tokens = Embedding(vocabulary, width, embedding_table=Normal(SIGMA))
        self.positions = PositionEmbedding(
            count("context", context), width, embedding_table=Normal(SIGMA)
        )
        self.dropout = Dropout(p=dropout)
        self.blocks = SequentialCell(
            Block(width, num_heads, dropout, depth) for _ in range(count("depth", depth))
        )
        self.norm = LayerNorm(width, epsilon=EPSILON)
        self.fc = Dense(width, vocabulary, Normal(SIGMA), "zeros")

    @classmethod
    def infer_arguments(cls, *input_specs: Spec) -> dict[str, Any]:
        shape, dtype = input_specs[0]
        if len(shape) != 2 or dtype not in INTEGERS:
            raise ShapeError(f"gpt takes (batch, time) integer ids, not {dtype} of shape {shape}")
        return {"context": shape[1]}

    def construct(self, ids: Tensor) -> Any:
        x = self.dropout(self.positions(self.tokens(ids)))
        return self.fc(self.norm(self.blocks(x)))

    def new_cache(self, places: int) -> list[Past]:
        features = self.tokens.embedding_size // self.num_heads
        return [Past.empty(places, self.num_heads, features) for _ in self.blocks]

    def next_logits(self, ids: Tensor, cache: list[Past]) -> Any:
        steps = ops.arange(ids.shape[1], dtype=ids.dtype) + cache[0].length
        x = self.tokens(ids) + ops.embedding(steps, self.positions.embedding_table)
        for block, past in zip(self.blocks, cache, strict=True):
            x = block(x, past)
        return self.fc(self.norm(x[:, -1:]))
