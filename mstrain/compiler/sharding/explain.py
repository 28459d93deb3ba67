"""Summaries of a rank's shardings and collectives, for `explain`."""

from __future__ import annotations

from dataclasses import dataclass

from mstrain.compiler.sharding.buckets import Bucket, message_bytes
from mstrain.compiler.sharding.placement import Sharding, rank_count
from mstrain.core.graph import Node
from mstrain.core.shapes import Shape


@dataclass(frozen=True)
class TensorSummary:
    role: str
    """`input`, `variable`, or `activation` for what a cell hands on."""
    name: str
    shape: Shape
    slices: Shape
    """Into how many parts each axis is cut."""
    terms: int
    """How many ranks hold a partial sum of each element; 1 if it is complete."""
    part: tuple[tuple[int, int], ...]
    """Where the rank's part starts and stops along each axis."""

    @staticmethod
    def of(role: str, name: str, node: Node, layout: Sharding, rank: int) -> TensorSummary:
        slices = tuple(cut.parts for cut in layout.cuts)
        part = tuple((span.start, span.stop) for span in layout.region(node.shape, rank))
        return TensorSummary(role, name, node.shape, slices, rank_count(layout.partial), part)


@dataclass(frozen=True)
class CollectiveSummary:
    kind: str
    """`AllReduce`, `AllGather`, `ReduceScatter` or `AllToAll`."""
    ranks: tuple[int, ...]
    dtype: str
    bytes: int
    """The larger of what the rank sends and what it receives."""
    tensors: int
    cells: list[str]

    @staticmethod
    def of(bucket: Bucket) -> CollectiveSummary:
        collective, members = bucket
        return CollectiveSummary(
            kind=str(collective.primitive).title().replace("_", ""),
            ranks=collective.params["channel"].ranks,
            dtype=collective.dtype.name,
            bytes=message_bytes(collective),
            tensors=len(members),
            cells=list(dict.fromkeys(x.origin.cell for x in members if x.origin.cell)),
        )
