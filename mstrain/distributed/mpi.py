"""Collectives on arrays in the host's memory."""

from typing import Any

from mstrain.core.dtypes import Array, uint8


class MpiCommunicator:
    """Data that is not summed is sent as bytes, since MPI has no bfloat16."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def all_reduce(self, sent: Array, received: Array) -> None:
        self._group.Allreduce(sent, received)

    def all_gather(self, sent: Array, received: Array) -> None:
        self._group.Allgather(sent.view(uint8), received.view(uint8))

    def reduce_scatter(self, sent: Array, received: Array) -> None:
        self._group.Reduce_scatter_block(sent, received)

    def all_to_all(self, sent: Array, received: Array) -> None:
        self._group.Alltoall(sent.view(uint8), received.view(uint8))
