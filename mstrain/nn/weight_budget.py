"""Finding out that a network is too large before its weights fill the memory."""

import os
import re
import resource
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import TypeVar

from mstrain.errors import UsageError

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


def within_memory(build: Callable[[], Built]) -> Built:
    """What `build` makes. A large network is first measured without values, and built again."""
    token = _tally.set(tally := _Tally(usable_memory()))
    try:
        built = build()
    finally:
        _tally.reset(token)
    return built if tally.weights <= DRAWN_AT_ONCE else build()


def only_measured(size: int) -> bool:
    """Count a new weight of `size` bytes, and tell whether it needs no values."""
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


def usable_memory(swap: int = 0) -> float:
    """The machine's or the container's bytes and `swap`, or what the process is limited to."""
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):  # no limit is spelt `max`
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(
        min(limits) + swap, inf if address_space == resource.RLIM_INFINITY else address_space
    )


def swap_bytes() -> int:
    with suppress(OSError):
        if found := re.search(r"SwapTotal: *(\d+) kB", Path("/proc/meminfo").read_text()):
            return int(found[1]) << 10
    return 0
