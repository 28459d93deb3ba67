"""Scaled dot-product attention over (batch, time, heads, features) tensors."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from math import inf

from mstrain.core import Tensor, bool_
from mstrain.core.dtypes import FLOATS
from mstrain.core.primitives import bitwise_or, contract, where
from mstrain.errors import ShapeError
from mstrain.ops import sampling
from mstrain.ops.activations import softmax
from mstrain.ops.creation import arange
from mstrain.ops.movement import concat, diagonals

__all__ = ["attention"]

SHORTEST_RUN, MOST_RUNS = 256, 8


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    segments: Tensor | None = None,
    offset: Tensor | int = 0,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * query . key) . value, in the shape of `query`."""
    batch, queries, heads, features = query.shape
    keys, groups = key.shape[1:3]
    key, value = (
        x.reshape(batch, keys, groups, 1, -1)
        .broadcast_to((batch, keys, groups, heads // groups, x.shape[-1]))
        .reshape(batch, keys, heads, -1)
        for x in (key, value)
    )
    masks = []
    if causal:
        masks.append(arange(keys) > (arange(queries) + offset).reshape(-1, 1))
    if key_mask is not None:
        masks.append((key_mask == 0).reshape(batch, 1, 1, keys))
    if segments is not None:
        own = segments.reshape(batch, 1, queries, 1)
        masks.append((own != segments.reshape(batch, 1, 1, keys)) | (own == 0))
    if scale is not None:
        query = query * (scale * features**0.5)
    return attend(sampling.dropout(attention_weights(query, key, masks), dropout), value)


def attention_weights(
    query: Tensor, key: Tensor, masks: Sequence[Tensor] = (), causal_from: int | None = None
) -> Tensor:
    """softmax(query . key / sqrt(features)), as (batch, heads, queries, keys).

    A boolean mask hides keys where it is true, and a float mask is added to the scores. A query
    from which all keys are hidden gets weights of zero. With `causal_from`, the first query stands
    at that key, and none sees a key after its own position.
    """
    # Scaling first keeps the scores within the range of float16.
    scores = contract(query * query.shape[-1] ** -0.5, key, equation="bqhf,bkhf->bhqk")
    hiding = [] if causal_from is None else [diagonals(scores) > causal_from]
    if not masks:  # every query sees at least the first key
        return softmax(where(hiding[0], -inf, scores) if hiding else scores)
    for mask in masks:
        if mask.dtype in FLOATS:
            hiding.append(mask == -inf)
            scores = scores + where(hiding[-1], 0, mask)
        elif mask.dtype == bool_:
            hiding.append(mask)
        else:
            raise ShapeError(f"an attention mask is bool or float, not {mask.dtype}")
    hidden = reduce(bitwise_or, hiding)
    blind = hidden.all(-1, keep_dims=True)
    return where(blind, 0, softmax(where(hidden & ~blind, -inf, scores)))


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend in blocks of queries, and skip the keys that are masked for a whole block."""
    length = query.shape[1]
    runs = max(1, min(length // SHORTEST_RUN, MOST_RUNS))
    results = []
    for start, stop in pairwise(length * n // runs for n in range(runs + 1)):
        weights = attention_weights(query[:, start:stop], key[:, :stop], causal_from=start)
        results.append(attend(weights, value[:, :stop]))
    return concat(results, 1)


def attend(weights: Tensor, value: Tensor) -> Tensor:
    """Each query's weighted sum of the values."""
    return contract(weights, value, equation="bhqk,bkhf->bqhf")
