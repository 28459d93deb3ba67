"""The keys and values of earlier tokens, which a decoder keeps while it generates."""

from __future__ import annotations

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from mstrain import ops
from mstrain.core import Parameter, Tensor
from mstrain.core.dtypes import float32


class Past(NamedTuple):
    """One block's cache. `length` says how many of its places are filled."""

    keys: Parameter
    values: Parameter
    length: Tensor | int = 0

    @staticmethod
    def empty(places: int, heads: int, features: int) -> Past:
        zeros = Tensor.wrap(np.zeros((1, places, heads, features), float32))
        return Past(*(Parameter(zeros, name, requires_grad=False) for name in ("keys", "values")))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Append the new tokens' keys and values, and attend to all up to each token."""
        keys = ops.write_slice(self.keys, key, self.length, axis=1)
        values = ops.write_slice(self.values, value, self.length, axis=1)
        return ops.attention(query, keys, values, causal=True, offset=self.length)


@runtime_checkable
class Decoder(Protocol):
    """A language model that can go on from a cache."""

    def new_cache(self, places: int) -> list[Past]: ...

    def next_logits(self, ids: Tensor, cache: list[Past]) -> Tensor:
        """Append (1, time) `ids`, and return (1, 1, tokens) logits for the token after them."""
