"""The processes that share a run: starting them, joining them, and what they send each other."""

from mstrain.distributed.launcher import JobExit, launch
from mstrain.distributed.world import World, fail, is_rank, joined, world

__all__ = ["JobExit", "World", "fail", "is_rank", "joined", "launch", "world"]
