"""From a table's file to splits: for training, and afterwards in the training's way."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Protocol

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.holdout import hold_out
from mstrain.data.io.files import counted, quoted
from mstrain.data.tables import labels
from mstrain.data.tables.blocks import Blocks
from mstrain.data.tables.dialect import Dialect, find_dialect, folded
from mstrain.data.tables.features import Features
from mstrain.data.tables.numbers import are_numbers
from mstrain.data.tables.scanning import Table, number_columns, scan
from mstrain.errors import UsageError

_UNNAMED = re.compile(r"(Unnamed: \d+)?")  # what pandas makes of an index that it wrote itself


class Settings(Protocol):
    """The keys of the `csv` source."""

    label: str | None
    features: list[str] | None
    ignore: list[str]
    categorical: list[str]
    encoding: str
    decimal: str | None
    day_first: bool | None
    match_case: bool | None


def load_table(
    path: Path, settings: Settings, eval_fraction: float, wants_classes: bool | None
) -> Dataset:
    wanted = [*filter(None, [settings.label]), *(settings.features or ()), *settings.ignore]
    dialect = find_dialect(path, settings.encoding, wanted)
    if settings.label is None and wants_classes is not None:
        raise UsageError(f"set `label` to the column of {path} to predict; {dialect.listed()}")
    label = None if settings.label is None else _spelt(dialect, [settings.label])[0]
    names = _feature_names(dialect, settings, label)
    categorical = _spelt(dialect, settings.categorical)
    table = _scanned(dialect, [*names, *filter(None, [label])], categorical, settings.decimal)
    rows = np.arange(len(table)) if label is None else labels.labelled_rows(table, label)
    _refuse_totals(table, rows)
    fitted: Fitted = {
        "label_column": label,
        "label_is_text": label in table.words,
        "class_names": label
        and labels.fit_classes(table, label, rows, wants_classes, settings.match_case),
        "label_scale": None,
        "delimiter": dialect.delimiter,
        "decimal": table.notation.decimal if table.notation.settled else None,
        "day_first": settings.day_first,
        "match_case": settings.match_case,
    }
    classes = labels.encoded_labels(table, rows, fitted) if fitted["class_names"] else None
    train, held = hold_out(len(rows), eval_fraction, classes)
    if classes is None and wants_classes is False:
        fitted["label_scale"] = labels.fit_scale(table, rows[train])
    targets = labels.encoded_labels(table, rows, fitted) if label and classes is None else classes
    features = Features.fit(table, names, rows[train], categorical, fitted)

    def split(part: Array) -> Split:
        return Split(features.encoded(rows[part]), None if targets is None else targets[part])

    return Dataset(
        split(train),
        split(held) if len(held) else None,
        class_names=fitted["class_names"] and tuple(fitted["class_names"]),
        label_scale=fitted["label_scale"],
        fitted=fitted,
        notes=(*_left_out(table, rows, label), *features.notes(rows)),
    )


def read_table(path: Path, settings: Settings, fitted: Fitted, labelled: bool) -> Split:
    """All rows, or with `labelled` those that have a label, which must then be a known one."""
    label = fitted["label_column"]
    wanted = [*fitted["numbers"], *fitted["dates"], *fitted["categories"], *filter(None, [label])]
    dialect = find_dialect(path, settings.encoding, wanted)
    if label is not None and labelled:
        return _read(dialect, settings, fitted, label, keep_all=False)
    if label is not None and dialect.has(label):
        try:
            return _read(dialect, settings, fitted, label, keep_all=True)
        except UsageError:
            pass  # nothing in the label column may stand in the way of a prediction
    return _read(dialect, settings, fitted, None, keep_all=True)


def _read(
    dialect: Dialect, settings: Settings, fitted: Fitted, label: str | None, keep_all: bool
) -> Split:
    numbers, words = [*fitted["numbers"]], [*fitted["dates"], *fitted["categories"]]
    if label is not None:
        (words if fitted["label_is_text"] else numbers).append(label)
    # A file that does not show its notation has the training's, if it looks like that one.
    alike = dialect.delimiter == fitted["delimiter"]
    decimal = settings.decimal or (fitted["decimal"] if alike else None)
    table = scan(Blocks(dialect), numbers, words, decimal)
    rows, targets = np.arange(len(table)), None
    if label is not None:
        present = labels.labelled_rows(table, label)
        if not keep_all:
            _refuse_totals(table, present)
        if not keep_all or len(present) == len(rows):
            rows, targets = present, labels.encoded_labels(table, present, fitted)
    features = Features(table, fitted)
    notes = [*_left_out(table, rows, label), *features.notes(rows)]
    return Split(features.encoded(rows), targets, notes=notes)


def _feature_names(dialect: Dialect, settings: Settings, label: str | None) -> list[str]:
    unused = {label, *_spelt(dialect, settings.ignore)}
    if settings.features is None:
        # By name, so that the order of the file's columns does not change the result.
        names = sorted((name for name in dialect.names if not _UNNAMED.fullmatch(name)), key=folded)
    elif label in (names := _spelt(dialect, settings.features)):
        raise UsageError(
            f"the label {quoted(str(label))} is among the `features`, so the network would be"
            " given the answer; take it out"
        )
    return [name for name in dict.fromkeys(names) if name not in unused]


def _spelt(dialect: Dialect, names: list[str]) -> list[str]:
    return [dialect.names[dialect.position(name)] for name in names]


def _scanned(
    dialect: Dialect, names: list[str], categorical: list[str], decimal: str | None
) -> Table:
    """The table with each column as the kind that it is. Number columns keep their order."""

    def scan_with(blocks: Blocks, numbers: set[str]) -> Table:
        words = [name for name in names if name not in numbers]
        return scan(blocks, [name for name in names if name in numbers], words, decimal)

    blocks, undeclared = Blocks(dialect), [name for name in names if name not in categorical]
    table = scan_with(blocks, set(number_columns(blocks, undeclared)))
    late = {
        name
        for name, words in table.words.items()
        if name not in categorical and are_numbers(words.names, words.counts())
    }
    return scan_with(Blocks(dialect), {*table.number_names, *late}) if late else table


def _refuse_totals(table: Table, rows: Array) -> None:
    if table.ends_in_totals and rows[-1] == len(table) - 1:
        raise table.dialect.error(
            len(table) - 1, "this row holds totals, not a sample; take it out"
        )


def _left_out(table: Table, rows: Array, label: str | None) -> list[str]:
    count = len(table) - len(rows)
    return [f"Left out {counted(count, 'row')} with no {quoted(str(label))}"] if count else []
