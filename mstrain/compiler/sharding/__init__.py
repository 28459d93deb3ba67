"""From the graph of a whole computation to the graph of one rank, with its collectives."""

from mstrain.compiler.sharding.collectives import Channel, Communicator
from mstrain.compiler.sharding.explain import CollectiveSummary, TensorSummary
from mstrain.compiler.sharding.partition import RankGraph, partition
from mstrain.compiler.sharding.placement import ParallelConfig, Sharding

__all__ = [
    "Channel",
    "CollectiveSummary",
    "Communicator",
    "ParallelConfig",
    "RankGraph",
    "Sharding",
    "TensorSummary",
    "partition",
]
