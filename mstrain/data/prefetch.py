"""Preparing the next batches in other threads while the step runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import TypeVar

from mstrain.system.resources import thread_count

Job = TypeVar("Job")
Result = TypeVar("Result")

WORTH_A_THREAD_SECONDS = 1e-3
"""Handing quicker work to another thread would cost a short step more than it saves."""
JOBS_AHEAD = 3
MOST_CORES = 32


def ahead(work: Callable[[Job], Result], jobs: Iterable[Job], threads: int) -> Iterator[Result]:
    """`map(work, jobs)`, which moves to other threads once two jobs in a row were slow."""
    jobs, slow_in_a_row = iter(jobs), 0
    for job in jobs:
        started = perf_counter()
        result = work(job)
        slow = perf_counter() - started > WORTH_A_THREAD_SECONDS
        slow_in_a_row = slow_in_a_row + 1 if slow else 0
        yield result
        if slow_in_a_row == 2:
            yield from in_threads(work, jobs, threads, JOBS_AHEAD)


def in_threads(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int, depth: int
) -> Iterator[Result]:
    """`map(work, jobs)` in other threads, at most `depth` jobs ahead of the reader."""
    pool = ThreadPoolExecutor(threads, "mstrain-data")
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def on_all_cores(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """`map(work, jobs)` for work that lets go of the GIL."""
    return in_threads(work, jobs, cores(), depth=2 * cores())


def cores() -> int:
    return min(thread_count(), MOST_CORES)
