"""Detect that a network is too large before its weights fill the memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from mstrain.errors import UsageError
from mstrain.system.resources import usable_memory

DRAWN_AT_ONCE = 1 << 27
"""Bytes of weights that take a fraction of a second to draw."""
COPIES = 3
"""Training holds each weight, its gradient and, as a rule, a slot of the optimizer."""

Built = TypeVar("Built")


@dataclass
class _Tally:
    memory: float
    weights: int = 0


_tally: ContextVar[_Tally | None] = ContextVar("tally", default=None)
_unset = ContextVar("unset", default=False)


@contextmanager
def unset_weights() -> Iterator[None]:
    """New weights in the block are zeros that take no memory, for a file to replace."""
    token = _unset.set(True)
    try:
        yield
    finally:
        _unset.reset(token)


def within_memory(build: Callable[[], Built]) -> Built:
    """Return `build()`. A large network is first measured without values, then built again."""
    token = _tally.set(tally := _Tally(usable_memory()))
    try:
        built = build()
    finally:
        _tally.reset(token)
    return built if tally.weights <= DRAWN_AT_ONCE else build()


def only_measured(size: int) -> bool:
    """Count a new weight of `size` bytes, and tell whether it needs no values."""
    if _unset.get():
        return True
    if (tally := _tally.get()) is None:
        return False
    tally.weights += size
    if tally.weights * COPIES > tally.memory:
        raise UsageError(
            f"the network does not fit in memory: its weights reach {tally.weights / 1e9:,.1f} GB"
            f" here, and training needs {COPIES} times that of the {tally.memory / 1e9:,.1f} GB"
            " that there are; make it smaller"
        )
    return tally.weights > DRAWN_AT_ONCE
