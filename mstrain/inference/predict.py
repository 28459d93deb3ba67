"""A finished run's predictions, as a CSV file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.data import Split
from mstrain.errors import UsageError
from mstrain.inference.load import FinishedRun, opened
from mstrain.inference.output_guard import check_output
from mstrain.system.files import replacing
from mstrain.train.meaning import Meaning, first_outputs

# Where the list separator is a semicolon, a spreadsheet starts a cell after one too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?")
_NEEDS_QUOTES = re.compile(r'[,;"\s]|^$')


class _Columns(NamedTuple):
    headers: list[str]
    format: str
    """Of each cell."""
    cells: Array


def predict(
    path: Path,
    source: Path,
    out: Path,
    overrides: Sequence[str] = (),
    allow_plugins: bool = False,
) -> int:
    """Write a row for each sample of `source`, and return how many there are."""
    with opened(path, overrides, allow_plugins) as run:
        check_output(out, [path], [source])
        if run.objective.criterion is None and len(run.data.sample) > 1:
            raise UsageError(
                "with `loss: none` this network takes the labels too, and gives a loss and no"
                " prediction; to predict, train it with its loss under `loss`"
            )
        split = run.read(source)
        meaning, done = Meaning(run.objective, run.data), 0
        with replacing(out) as file:
            for output in first_outputs(run.objective, split, run.batch_size):
                rows = range(done, done + len(output))
                parts = [*_predicted(run, meaning, output), *_origins(run, split, rows)]
                file.write(_lines(parts, with_header=not done).encode(errors="replace"))
                done = rows.stop
    return done


def _predicted(run: FinishedRun, meaning: Meaning, output: Array) -> list[_Columns]:
    if (scores := meaning.scores(output)) is None:
        values = meaning.values(output)
        return [_Columns(_prediction_headers(values.shape[1]), "%.9g", values)]
    names = meaning.class_names(scores.shape[-1])
    cells = np.array([text_cell(name) for name in names], object)
    if "vocabulary" in run.data.fitted:
        scores, output = scores[:, -1], output[:, -1]  # the character after the whole window
    winners = cells[scores.argmax(-1).reshape(len(scores), -1)]
    chosen = _Columns(_prediction_headers(winners.shape[1]), "%s", winners)
    if winners.shape[1] > 1:
        return [chosen]
    probabilities = meaning.probabilities(scores, output).reshape(len(scores), -1)
    return [chosen, _Columns([f"p_{name}" for name in names], "%.7g", probabilities)]


def _prediction_headers(count: int) -> list[str]:
    return ["prediction"] if count == 1 else [f"prediction_{each}" for each in range(count)]


def _origins(run: FinishedRun, split: Split, rows: range) -> list[_Columns]:
    """What tells the rows apart, where the input has no rows of its own."""
    if split.names is not None:
        header, texts = "file", split.names[rows.start : rows.stop]
    elif vocabulary := run.data.fitted.get("vocabulary"):
        windows = split.inputs[np.array(rows)].tolist()
        header, texts = "context", ["".join(vocabulary[at] for at in each) for each in windows]
    else:
        return []
    return [_Columns([header], "%s", np.array([[text_cell(text)] for text in texts], object))]


def _lines(parts: Sequence[_Columns], with_header: bool) -> str:
    header = ",".join(text_cell(name) for part in parts for name in part.headers) + "\n"
    line = ",".join(part.format for part in parts for _ in part.headers) + "\n"
    cells = np.hstack([part.cells.astype(object) for part in parts])
    return header * with_header + (line * len(cells)) % tuple(cells.ravel())


def text_cell(text: str) -> str:
    """The text as a CSV cell that no spreadsheet takes for a formula."""
    if not _NUMBER.fullmatch(text):
        text = _FORMULA.sub(r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
