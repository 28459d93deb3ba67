"""From a table's file to splits: for training, and afterwards in the training's way."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.fields import LABEL
from mstrain.data.fingerprint import fingerprint
from mstrain.data.io.files import counted, quoted
from mstrain.data.source import IN_MEMORY, Request, inputs_and_labels
from mstrain.data.splits import Parts, Samples
from mstrain.data.tables import labels
from mstrain.data.tables.dialect import Header, find_dialect, folded
from mstrain.data.tables.features import Features
from mstrain.data.tables.frames import Frame
from mstrain.data.tables.numbers import are_numbers
from mstrain.data.tables.raw_inputs import CATEGORIES, NUMBERS
from mstrain.data.tables.scanning import CsvRows, Rows, Table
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
    path: Path, settings: Settings, divide: Callable[[Samples, Request], Parts], request: Request
) -> Dataset:
    wanted_label, wants_classes = settings.label, request.wants_classes
    source: Rows
    if request.given is None:
        wanted = [*filter(None, [settings.label]), *(settings.features or ()), *settings.ignore]
        source = CsvRows(find_dialect(path, settings.encoding, wanted))
    else:
        inputs, given_labels = inputs_and_labels(request.given.train)
        wanted_label = wanted_label or (None if given_labels is None else LABEL)
        source = Frame.of(inputs, given_labels, wanted_label or "")
    header = source.header
    if wanted_label is None and wants_classes is not None:
        raise UsageError(f"set `label` to the column of {path} to predict; {header.listed()}")
    label = None if wanted_label is None else _spelt(header, [wanted_label])[0]
    names = _feature_names(header, settings, label)
    categorical = _spelt(header, settings.categorical)
    table = _scanned(source, [*names, *filter(None, [label])], categorical, settings.decimal)
    rows = np.arange(len(table)) if label is None else labels.labelled_rows(table, label)
    _refuse_totals(table, rows)
    fitted: Fitted = {
        "label_column": label,
        "label_is_text": label in table.words,
        "class_names": label
        and labels.fit_classes(table, label, rows, wants_classes, settings.match_case),
        "label_scale": None,
        "delimiter": source.delimiter,
        "decimal": table.notation.decimal if table.notation.settled else None,
        "day_first": settings.day_first,
        "match_case": settings.match_case,
        "as_fields": not request.fields.isdisjoint((NUMBERS, CATEGORIES)),
    }
    classes = labels.encoded_labels(table, rows, fitted) if fitted["class_names"] else None
    train, held, test = parts = divide(Samples(len(rows), classes), request)
    if classes is None and request.labels == "values":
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
        choices={CATEGORIES: features.choices},
        digest=fingerprint([table.fingerprint().encode(), held, test]),
        test=split(test) if len(test) else None,
        parts=parts,
    )


def read_table(path: Path, settings: Settings, fitted: Fitted, labelled: bool) -> Split:
    label = fitted["label_column"]
    wanted = [*fitted["numbers"], *fitted["dates"], *fitted["categories"], *filter(None, [label])]
    source = CsvRows(find_dialect(path, settings.encoding, wanted))
    return read_rows(source, settings, fitted, labelled)


def read_rows(source: Rows, settings: Settings, fitted: Fitted, labelled: bool) -> Split:
    """All rows, or with `labelled` those that have a label, which must then be a known one."""
    label = fitted["label_column"] if labelled else None
    numbers, words = [*fitted["numbers"]], [*fitted["dates"], *fitted["categories"]]
    if label is not None:
        (words if fitted["label_is_text"] else numbers).append(label)
    # A file that does not show its notation has the training's, if it looks like that one.
    alike = source.delimiter == fitted["delimiter"]
    decimal = settings.decimal or (fitted["decimal"] if alike else None)
    table = source.scan(numbers, words, decimal)
    rows, targets = np.arange(len(table)), None
    if label is not None:
        rows = labels.labelled_rows(table, label)
        _refuse_totals(table, rows)
        targets = labels.encoded_labels(table, rows, fitted)
    features = Features(table, fitted)
    is_file = source.header.path != IN_MEMORY  # nobody reads the notes on a call's data
    notes = [*_left_out(table, rows, label), *features.notes(rows)] if is_file else []
    return Split(features.encoded(rows), targets, notes=notes)


def _feature_names(header: Header, settings: Settings, label: str | None) -> list[str]:
    unused = {label, *_spelt(header, settings.ignore)}
    if settings.features is None:
        # By name, so that the order of the file's columns does not change the result.
        names = sorted((name for name in header.names if not _UNNAMED.fullmatch(name)), key=folded)
    elif label in (names := _spelt(header, settings.features)):
        raise UsageError(
            f"the label {quoted(str(label))} is among the `features`, so the network would be"
            " given the answer; take it out"
        )
    return [name for name in dict.fromkeys(names) if name not in unused]


def _spelt(header: Header, names: list[str]) -> list[str]:
    return [header.names[header.position(name)] for name in names]


def _scanned(source: Rows, names: list[str], categorical: list[str], decimal: str | None) -> Table:
    """The table with each column as the kind that it is. Number columns keep their order."""

    def scan_with(numbers: set[str]) -> Table:
        words = [name for name in names if name not in numbers]
        return source.scan([name for name in names if name in numbers], words, decimal)

    table = scan_with(set(source.number_columns([x for x in names if x not in categorical])))
    late = {
        name
        for name, words in table.words.items()
        if name not in categorical and are_numbers(words.names, words.counts())
    }
    return scan_with({*table.number_names, *late}) if late else table


def _refuse_totals(table: Table, rows: Array) -> None:
    if table.ends_in_totals and rows[-1] == len(table) - 1:
        raise table.header.error(len(table) - 1, "this row holds totals, not a sample; take it out")


def _left_out(table: Table, rows: Array, label: str | None) -> list[str]:
    count = len(table) - len(rows)
    return [f"Left out {counted(count, 'row')} with no {quoted(str(label))}"] if count else []
