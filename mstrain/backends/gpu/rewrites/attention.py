"""Attention as calls of cuDNN, which never stores the scores."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from mstrain.backends.gpu.libraries.attention import (
    Attention,
    fused_attention,
    fused_attention_grad,
)
from mstrain.backends.gpu.libraries.calls import Offered
from mstrain.core import primitives as p
from mstrain.core.attention import Settings
from mstrain.core.dtypes import HALVES, float32, int32
from mstrain.core.tensor import Tensor

VECTOR = 8
"""Rows of features, and those of a bias, must fill 16 bytes evenly."""
HIDDEN = -61440.0
"""Added to a hidden key's score. Minus infinity could make NaN of a tile that is hidden whole."""


class Masks(NamedTuple):
    bias: tuple[Tensor, ...] = ()
    seeing: Tensor | None = None
    """False at the queries that see no key. Their bias hides nothing, and they are zeroed."""

    def zeroed(self, x: Tensor) -> Tensor:
        return x if self.seeing is None else p.where(self.seeing.expand_dims(-1), x, 0)


def forward(offered: Offered, *inputs: Tensor, settings: Settings) -> Tensor | None:
    call = _call_for(inputs, settings)
    if call is None or not offered(call):
        return None
    masks = _masks(inputs, settings)
    packed = fused_attention(*inputs[:3], *masks.bias, call=call)
    return masks.zeroed(packed[: prod(call.query)].reshape(call.query))


def backward(offered: Offered, grad: Tensor, *inputs: Tensor, settings: Settings) -> Tensor | None:
    call = _call_for(inputs, settings)
    if call is None or not offered(call) or not offered(call._replace(backward=True)):
        return None
    masks = _masks(inputs, settings)
    # If the graph has the forward pass too, this is merged with it.
    attended = fused_attention(*inputs[:3], *masks.bias, call=call)
    operands = *inputs[:3], *masks.bias, attended, masks.zeroed(grad)
    packed = fused_attention_grad(*operands, call=call._replace(backward=True))
    (batch, queries, _, features), (_, keys, groups, _) = call.query, call.key
    of_query = packed[: grad.size].reshape(batch, queries, groups, -1, features).swapaxes(2, 3)
    of_pairs = (
        packed[grad.size :].reshape(2, batch, keys, groups, features).transpose(1, 2, 0, 3, 4)
    )
    return p.concat(*(x.reshape(batch, -1, groups, features) for x in (of_query, of_pairs)), axis=1)


def _call_for(inputs: Sequence[Tensor], settings: Settings) -> Attention | None:
    """cuDNN's dropout would not draw our random numbers, and its mask cannot move with a tensor."""
    query, key, _, *extras = inputs
    offset, tags, _, draws, _ = settings.named(extras)
    if query.dtype not in HALVES or key.dtype != query.dtype or query.shape[3] % VECTOR:
        return None
    if offset is not None or draws is not None or (tags is not None and key.shape[1] % VECTOR):
        return None
    shapes = query.shape, key.shape
    return Attention(query.dtype, *shapes, settings.scale, settings.causal, tags is not None)


def _masks(inputs: Sequence[Tensor], settings: Settings) -> Masks:
    """All layers share these."""
    query, key, _, *extras = inputs
    _, query_tags, key_tags, *_ = settings.named(extras)
    if query_tags is None or key_tags is None:
        return Masks()
    visible = query_tags[:, :, None] == key_tags[:, None]
    if settings.causal:
        queries, keys = (p.iota(size=x.shape[1], dtype=int32) for x in (query, key))
        visible = visible & (keys <= queries[:, None])
    seeing = visible.any(-1, keep_dims=True)
    return Masks((((seeing & ~visible).astype(float32) * HIDDEN).astype(query.dtype),), seeing)
