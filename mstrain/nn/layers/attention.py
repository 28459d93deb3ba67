"""Multi-head attention."""

from typing import Any

from mstrain import ops
from mstrain.core import Parameter, Tensor, bool_, register
from mstrain.core.shapes import Shape, Spec
from mstrain.errors import ShapeError
from mstrain.nn.cell import Cell
from mstrain.nn.initializers import initializer
from mstrain.nn.layers.dense import Dense
from mstrain.nn.layers.shape_inference import size_along
from mstrain.ops.arguments import count, divisor, fraction, require_axes
from mstrain.ops.attention import attend, attention_weights

__all__ = ["MultiheadAttention"]


@register
class MultiheadAttention(Cell):
    """Scaled dot-product attention in several heads, between learned projections.

    Tensors are (time, batch, features), or with `batch_first`, which a config implies, (batch,
    time, features). With `causal`, a query sees no key after its own position.

    >>> MultiheadAttention(8, 2, batch_first=True, causal=True)(ops.ones((3, 5, 8))).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        has_bias: bool = True,
        *,
        batch_first: bool = False,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.embed_dim = count("embed_dim", embed_dim)
        self.num_heads = divisor("num_heads", num_heads, embed_dim=embed_dim)
        self.dropout = fraction("dropout", dropout)
        self.batch_first, self.causal = batch_first, causal
        self.in_proj_weight = Parameter(initializer("xavier_uniform", (3 * embed_dim, embed_dim)))
        self.in_proj_bias = Parameter(initializer("zeros", 3 * embed_dim)) if has_bias else None
        self.out_proj = Dense(embed_dim, embed_dim, has_bias=has_bias)

    @classmethod
    def infer_arguments(cls, *input_specs: Spec) -> dict[str, Any]:
        return {"embed_dim": size_along(-1, cls, input_specs[0]), "batch_first": True}

    def construct(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
    ) -> Tensor | tuple[Tensor, ...]:
        """Given `value`, a tuple of the result and, if needed, the weights, as in MindSpore.

        Otherwise the result alone: the values are then the keys, and those default to the queries.
        `key_padding_mask` is (batch, keys); `attn_mask` is (queries, keys) or (batch * heads,
        queries, keys). Masks hide where they are true or, if float, are added to the scores.
        """
        key = query if key is None else key
        queries, keys, values = self.project(query, key, key if value is None else value)
        scores = (len(queries), self.num_heads, queries.shape[1], keys.shape[1])
        masks = _aligned_masks(scores, key_padding_mask, attn_mask)
        dropout = self.dropout if self.training else 0.0
        hides_only_keys = attn_mask is None and all(mask.dtype == bool_ for mask in masks)
        if hides_only_keys and not (value is not None and need_weights):
            real = None if key_padding_mask is None else ~key_padding_mask
            mixed = ops.attention(
                queries, keys, values, causal=self.causal, key_mask=real, dropout=dropout
            )
        else:
            weights = ops.dropout(attention_weights(queries, keys, masks, self.causal), dropout)
            mixed = attend(weights, values)
        mixed = self.out_proj(mixed.flatten(start_dim=2))
        result: Tensor = mixed if self.batch_first else mixed.swapaxes(0, 1)
        if value is None:
            return result
        if not need_weights:
            return (result,)
        return result, weights.mean(1) if average_attn_weights else weights

    def project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Queries, keys and values as (batch, time, heads, features)."""
        # Inputs that are the same tensor share one, larger product.
        if query is key is value:
            return self._projections(query, first=0, parts=3)
        if key is value:
            return self._projections(query, 0, 1) + self._projections(key, 1, 2)
        return [self._projections(x, part, 1)[0] for part, x in enumerate((query, key, value))]

    def _projections(self, x: Tensor, first: int, parts: int) -> list[Tensor]:
        leading = ("batch", "time") if self.batch_first else ("time", "batch")
        require_axes("MultiheadAttention", x, *leading, "features")
        if x.shape[2] != self.embed_dim:
            raise ShapeError(f"embed_dim is {self.embed_dim}, but the input has shape {x.shape}")
        x = x if self.batch_first else x.swapaxes(0, 1)
        rows = slice(first * self.embed_dim, (first + parts) * self.embed_dim)
        bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
        heads = self.num_heads, self.embed_dim // self.num_heads
        projected = ops.dense(x, self.in_proj_weight[rows], bias)
        return list(ops.unstack(projected.reshape(*x.shape[:2], parts, *heads), axis=2))

    def extend_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, causal={self.causal}"


def _aligned_masks(scores: Shape, padding: Tensor | None, pairs: Tensor | None) -> list[Tensor]:
    """The masks that were given, shaped to broadcast with the scores."""
    batch, heads, queries, keys = scores
    masks = []
    if padding is not None:
        if padding.shape != (batch, keys):
            raise ShapeError(f"key_padding_mask must be {(batch, keys)}, not {padding.shape}")
        masks.append(padding.reshape(batch, 1, 1, keys))
    if pairs is not None:
        shared, own = (queries, keys), (batch * heads, queries, keys)
        if pairs.shape not in (shared, own):
            raise ShapeError(f"attn_mask must be {shared} or {own}, not {pairs.shape}")
        masks.append(pairs if pairs.shape == shared else pairs.reshape(scores))
    return masks
