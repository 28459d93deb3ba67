"""The cores, cache and memory that this process may use."""

import os
import resource
import warnings
from contextlib import suppress
from math import inf
from pathlib import Path

from mstrain.errors import UsageError
from mstrain.system import cgroups

THREADS_VARIABLE = "MSTRAIN_THREADS"
MOST_THREADS = 1024


def thread_count() -> int:
    """Return the user's choice, or else the cores that affinity and CPU quotas allow."""
    if chosen := os.environ.get(THREADS_VARIABLE):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= MOST_THREADS:
            raise UsageError(f"{THREADS_VARIABLE} is {chosen!r}; give 1 to {MOST_THREADS}")
        return int(chosen)
    cores = len(allowed_cores()) or os.cpu_count() or 1
    return min(cores, MOST_THREADS, *cgroups.core_limits())


def allowed_cores() -> list[int]:
    """Return the process's CPU affinity, which is empty on a system that has none."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def bind_to_cores(cores: list[int]) -> None:
    """Keep the calling thread, and those that it starts from now on, on these cores."""
    os.sched_setaffinity(0, cores)


def l2_bytes() -> int | None:
    """Return the size of one core's L2 cache, if the system reports it."""
    with suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return 1024 * int(size.strip().removesuffix("K"))
    return None


def usable_memory(swap: int = 0) -> float:
    """Return the bytes of memory plus `swap`, within any quota and address-space limit."""
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    # Every run asks this, and importing psutil would add 20 to 40 ms to its start.
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = min([physical, *cgroups.memory_limits()])
    return min(memory + swap, inf if address_space == resource.RLIM_INFINITY else address_space)


def swap_bytes() -> int:
    import psutil

    with warnings.catch_warnings(action="ignore"):  # some containers lack the paging statistics
        return int(psutil.swap_memory().total)
