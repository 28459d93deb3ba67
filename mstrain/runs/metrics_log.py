"""Writing `metrics.jsonl` without slowing a step that takes microseconds."""

import json
import os
from collections.abc import Callable, Iterable
from itertools import islice
from math import isfinite
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mstrain.core.dtypes import Array


class StepResults(NamedTuple):
    """The results of consecutive steps. Each array has one value a step."""

    rows: Array
    losses: Array
    overflows: Array
    scales: Array | None = None
    """The loss scale that the step left for the next one, if there is a scale."""


class _StepRow(NamedTuple):
    step: int
    epoch: int
    loss: float
    updates: int
    """How many earlier steps were not skipped."""
    scale: float | None
    skipped: bool


class MetricsLog:
    """Writes `metrics.jsonl`. Rows are buffered, which never changes what is written."""

    def __init__(self, file: BinaryIO, every: int, rates_after: Callable[[Array], Array]) -> None:
        self._file, self._every, self._rates_after = file, every, rates_after
        self._pending: list[_StepRow | dict[str, Any]] = []
        self.rows = 0
        """The number of rows in the file."""
        self.mirror: Callable[[Iterable[dict[str, Any]]], None] | None = None
        """A function that also gets each row that is written."""

    def rewind(self, rows: int) -> None:
        """Drop all but the first `rows` rows, or as many whole ones as there are."""
        self._file.seek(0)
        self.rows = size = 0
        for line in islice(self._file, rows):
            if line.endswith(b"\n"):
                self.rows, size = self.rows + 1, size + len(line)
        self._file.seek(size)
        self._file.truncate()

    def add_steps(self, results: StepResults, steps: range, epoch: int, updates: int) -> None:
        """Log results. `steps` are their numbers, and `updates` were made before them."""
        logged = slice(-steps.start % self._every, len(steps), self._every)
        if not (numbers := steps[logged]):
            return
        updated = ~results.overflows
        self._pending += map(
            _StepRow,
            numbers,
            [epoch] * len(numbers),
            results.losses[logged].tolist(),
            (updates + updated.cumsum() - updated)[logged].tolist(),
            [None] * len(numbers) if results.scales is None else results.scales[logged].tolist(),
            results.overflows[logged].tolist(),
        )

    def add_epoch(self, record: dict[str, Any]) -> None:
        self._pending.append(record)

    def flush(self) -> None:
        rows, self._pending = self._pending, []
        updates = [row.updates for row in rows if isinstance(row, _StepRow)]
        rates = iter(self._rates_after(np.array(updates)).tolist() if updates else ())
        lines = [
            _step_line(row, next(rates)) if isinstance(row, _StepRow) else json.dumps(row)
            for row in rows
        ]
        self._file.write("".join(f"{line}\n" for line in lines).encode())
        self._file.flush()
        self.rows += len(lines)
        if self.mirror is not None:
            self.mirror(map(json.loads, lines))

    def sync(self) -> None:
        """Make sure that all rows outlast a power cut."""
        self.flush()
        os.fsync(self._file.fileno())


class NoLog(MetricsLog):
    """A log that discards its rows, for the ranks that write nothing."""

    def __init__(self) -> None:
        self.rows = 0

    def add_steps(self, results: StepResults, steps: range, epoch: int, updates: int) -> None: ...

    def add_epoch(self, record: dict[str, Any]) -> None: ...

    def flush(self) -> None: ...

    def sync(self) -> None: ...


def _step_line(row: _StepRow, rate: float) -> str:
    line = (
        f'{{"step": {row.step}, "epoch": {row.epoch}, "loss": {_number(row.loss)},'
        f' "learning_rate": {_number(rate)}'
    )
    if row.scale is not None:
        line += f', "loss_scale": {_number(row.scale)}, "skipped": {str(row.skipped).lower()}'
    return line + "}"


def _number(value: float) -> str:
    """Nine digits give a float32 back exactly. JSON has no NaN."""
    return f"{value:.9g}" if isfinite(value) else "null"
