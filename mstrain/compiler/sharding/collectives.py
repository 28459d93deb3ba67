"""The four collectives, as primitives on matrices that have a row for each rank, or one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mstrain.core.dispatch import External
from mstrain.core.dtypes import Array
from mstrain.core.shapes import Order, Spec, row_major
from mstrain.core.tensor import Tensor


class Communicator(Protocol):
    """Joins a group of ranks. Arrays are flat and on their devices. Sums have 32 bits or more."""

    def all_reduce(self, sent: Array, received: Array) -> None:
        """Each rank receives the sum of what all send."""

    def all_gather(self, sent: Array, received: Array) -> None:
        """Each rank receives what all send, one after another."""

    def reduce_scatter(self, sent: Array, received: Array) -> None:
        """Rank i receives the sum of the i-th blocks."""

    def all_to_all(self, sent: Array, received: Array) -> None:
        """Rank i receives the i-th blocks, one after another."""


@dataclass(eq=False)
class Channel:
    """A group of ranks. Planning needs only their numbers; running needs the communicator."""

    ranks: tuple[int, ...]
    communicator: Communicator | None = field(default=None, repr=False)


class Collective(External):
    """A second input is the result of the collective before, and only fixes their order."""

    def __init__(self, name: str, gathers: bool) -> None:
        super().__init__(name)
        self.gathers = gathers

    def infer(self, x: Tensor, *_: Tensor, channel: Channel) -> Spec:
        return Spec((len(channel.ranks) if self.gathers else 1, x.shape[1]), x.dtype)

    def reference(self, x: Array, *_: Array, channel: Channel) -> Array:
        result = np.empty(self.infer(Tensor.wrap(x), channel=channel).shape, x.dtype)
        self.perform(x.ravel(), result.ravel(), channel=channel)
        return result

    def orders(self, given: Sequence[Order], **params: Any) -> tuple[Order, ...]:
        return (row_major(2),) * (len(given) + 1)

    def perform(self, *inputs_then_result: Array, **params: Any) -> None:
        communicate = getattr(params["channel"].communicator, self.name)
        communicate(inputs_then_result[0], inputs_then_result[-1])


all_reduce = Collective("all_reduce", gathers=False)
all_gather = Collective("all_gather", gathers=True)
reduce_scatter = Collective("reduce_scatter", gathers=False)
all_to_all = Collective("all_to_all", gathers=True)
