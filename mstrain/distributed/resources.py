"""Divide one machine's cores and GPUs among the ranks that run on it."""

import os
from typing import NamedTuple

from mstrain.system.resources import THREADS_VARIABLE, allowed_cores, bind_to_cores, thread_count

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


class Share(NamedTuple):
    environment: dict[str, str]
    cores: list[int]
    """The cores to bind the rank to. Empty if it would have to share them."""

    def bind(self) -> None:
        if self.cores:
            bind_to_cores(self.cores)


def share_of_cores(local_rank: int, ranks: int) -> Share:
    """Give the rank an equal share of our cores, unless the user has set its thread count.

    Equal thread counts also make the ranks add up in one order, so that replicas stay identical.
    """
    named = bool(os.environ.get(THREADS_VARIABLE))
    threads = thread_count() if named else max(thread_count() // ranks, 1)
    cores = allowed_cores()
    each = len(cores) // ranks
    own = cores[local_rank * each : (local_rank + 1) * each]
    names = THREADS_VARIABLE, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    environment = {name: os.environ.get(name) or str(threads) for name in names}
    return Share(environment, own if each >= threads else [])


def share_of_gpus(local_rank: int) -> dict[str, str]:
    """Return the variable that shows a rank only its own GPU, unless it was given one already."""
    visible = os.environ.get(GPUS_VARIABLE)
    if visible is None:
        return {GPUS_VARIABLE: str(local_rank)}
    gpus = visible.split(",")
    return {GPUS_VARIABLE: gpus[local_rank]} if local_rank < len(gpus) else {}
