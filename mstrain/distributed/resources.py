"""Divide one machine's cores and GPUs among the ranks that run on it."""

import os
from typing import NamedTuple

from mstrain.system.resources import THREADS_VARIABLE, allowed_cores, bind_to_cores, thread_count

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


class Share(NamedTuple):
    environment: dict[str, str]
    cores: list[int]
    """To bind the rank to; none if it would have to share them."""

    def bind(self) -> None:
        if self.cores:
            bind_to_cores(self.cores)


def share_of_cores(place: int, ranks: int) -> Share:
    """An equal share of this process's cores, unless the user has named the threads of a rank.

    Equal thread counts also make the ranks add up in one order, so that replicas stay identical.
    """
    named = bool(os.environ.get(THREADS_VARIABLE))
    threads = thread_count() if named else max(thread_count() // ranks, 1)
    cores = allowed_cores()
    each = len(cores) // ranks
    names = THREADS_VARIABLE, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    environment = {name: os.environ.get(name) or str(threads) for name in names}
    return Share(environment, cores[place * each : (place + 1) * each] if each >= threads else [])


def share_of_gpus(place: int, ranks: int) -> dict[str, str]:
    """The setting that makes the rank's own GPU its first. One that has been given one keeps it."""
    visible = os.environ.get(GPUS_VARIABLE)
    if visible is None:
        return {GPUS_VARIABLE: str(place)}
    gpus = visible.split(",")
    return {GPUS_VARIABLE: gpus[place]} if len(gpus) >= ranks else {}
