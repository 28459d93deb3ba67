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
class _Budget:
    memory: float
    weights: int = 0


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)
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
    token = _budget.set(budget := _Budget(usable_memory()))
    try:
        built = build()
    finally:
        _budget.reset(token)
    return built if budget.weights <= DRAWN_AT_ONCE else build()


def only_measured(size: int) -> bool:
    """Count a new weight of `size` bytes, and tell whether it needs no values."""
    if _unset.get():
        return True
    if (budget := _budget.get()) is None:
        return False
    budget.weights += size
    if budget.weights * COPIES > budget.memory:
        raise UsageError(
            f"the network does not fit in memory: its weights reach {budget.weights / 1e9:,.1f} GB"
            f" here, and training needs {COPIES} times that of the {budget.memory / 1e9:,.1f} GB"
            " that there are; make it smaller"
        )
    return budget.weights > DRAWN_AT_ONCE
