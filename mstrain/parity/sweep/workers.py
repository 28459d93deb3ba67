"""Running cases in other processes, so that one that crashes fails alone."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import get_context, resource_tracker
from multiprocessing.connection import Connection, wait
from time import perf_counter

from mstrain.backends.cpu.machine import thread_count
from mstrain.distributed.launcher import ON_SHARED_CORES
from mstrain.errors import MstrainError, UsageError
from mstrain.parity.comparison import compare
from mstrain.parity.kinds import KINDS, CannotCompareError, load_for
from mstrain.parity.sweep.cases import Case
from mstrain.parity.sweep.results import Result, Results

MOST_DEFAULT_JOBS = 8


def run_cases(
    cases: Sequence[Case], jobs: int | None, finished: Callable[[Result], None]
) -> Results:
    """By default with one process for each core. `finished` hears of each case as it ends."""
    jobs = jobs or min(thread_count(), MOST_DEFAULT_JOBS)
    waiting, results = deque(enumerate(cases)), {}
    idle: list[_Worker] = []
    busy: dict[Connection, tuple[_Worker, int]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                worker = idle.pop() if idle else _Worker()
                position, case = waiting.popleft()
                busy[worker.connection] = worker, position
                worker.start(case)
            for connection in wait(list(busy)):
                assert isinstance(connection, Connection)
                worker, position = busy[connection]
                results[position], reusable = worker.result(cases[position])
                del busy[connection]
                if reusable:
                    idle.append(worker)
                else:
                    worker.stop()
                finished(results[position])
    finally:
        for worker in *idle, *(worker for worker, _ in busy.values()):
            worker.stop()
    return Results(results[position] for position in range(len(cases)))


class _Worker:
    def __init__(self) -> None:
        processes = get_context("spawn")
        self.connection, theirs = processes.Pipe()
        self._process = processes.Process(target=_serve, args=(theirs,))
        # The process inherits this mask, so Ctrl-C reaches only the parent, which then ends it.
        resource_tracker.ensure_running()  # starting this would lift the mask
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        self._started = 0.0

    def start(self, case: Case) -> None:
        self._started = perf_counter()
        with suppress(OSError):  # a process that has died shows when its result is read
            self.connection.send(case)

    def result(self, case: Case) -> tuple[Result, bool]:
        """The result, and whether the process can take another case."""
        try:
            result, reusable = self.connection.recv()
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            result, reusable = Result(case, "failed", f"the process died: {cause}"), False
        return result._replace(seconds=perf_counter() - self._started), reusable

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def _serve(connection: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for results
    os.environ.update(ON_SHARED_CORES | dict(os.environ))  # a case's ranks run beside other cases
    with suppress(EOFError, OSError):
        while True:
            answer = _run(connection.recv())
            sys.stdout.flush()
            connection.send(answer)


def _run(case: Case) -> tuple[Result, bool]:
    """A plugin may change anything in its process, which then takes no further case."""
    reusable = False
    try:
        config = load_for(KINDS[case.kind], case.config, case.overrides)
        reusable = not config.plugins
        verdict = compare(KINDS[case.kind], config, case.steps, case.tolerances)
    except CannotCompareError as error:
        return Result(case, "skipped", str(error)), reusable
    except MstrainError as error:
        return Result(case, "failed", str(error), is_mistake=isinstance(error, UsageError)), False
    except Exception as error:
        headline = f"{type(error).__name__}: {error}"
        return Result(case, "failed", f"{headline}\n{traceback.format_exc().rstrip()}"), False
    return Result(case, "passed" if verdict.passed else "failed", verdict.reason, verdict), reusable
