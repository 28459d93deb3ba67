"""A table's label column, as classes or as values."""

from __future__ import annotations

import numpy as np
import pyarrow.compute as pc

from mstrain.core.dtypes import Array, float32, int32
from mstrain.data.dataset import Fitted
from mstrain.data.io.array_files import distinct_labels
from mstrain.data.io.files import quoted, some_of
from mstrain.data.moments import moments
from mstrain.data.tables.categories import UNKNOWN, fit_categories, places_among
from mstrain.data.tables.numbers import as_array
from mstrain.data.tables.scanning import Table
from mstrain.errors import UsageError

FEW_CLASSES = 20
"""Up to so many labels pass for classes whatever they look like."""


def labelled_rows(table: Table, name: str) -> Array:
    if name in table.words:
        words = table.words[name]
        present = as_array(pc.not_equal(words.names, ""))[words.at(slice(None))]
    else:
        present = ~np.isnan(table.numbers[:, -1])
    if not present.any():
        raise UsageError(f"{table.header.path}: the label column {quoted(name)} is empty")
    return np.flatnonzero(present)


def fit_classes(
    table: Table, name: str, rows: Array, wants_classes: bool | None, match_case: bool | None
) -> list[str] | None:
    """The names of the classes, or None if the labels are values."""
    if name in table.words:
        classes, whole = fit_categories(table, name, rows, match_case), True
    elif wants_classes is False:
        return None
    else:
        values = np.unique(table.numbers[rows, -1])
        whole = bool((values == np.rint(values)).all())
        if wants_classes is None and not np.array_equal(values, np.arange(max(2, len(values)))):
            return None
        classes, _ = distinct_labels(values)
    column = f"{table.header.path}: the label column {quoted(name)}"
    if len(classes) < 2:
        raise UsageError(f"{column} has only the class {quoted(classes[0])}; it takes two")
    if wants_classes and len(classes) > FEW_CLASSES and (not whole or 2 * len(classes) > len(rows)):
        raise UsageError(
            f"{column} has {len(classes):,} different values in {len(rows):,} rows, which do not"
            " look like the classes that the loss takes; to predict a number, use a loss such as"
            " MSELoss"
        )
    return classes


def fit_scale(table: Table, rows: Array) -> tuple[float, float]:
    mean, std = moments(lambda chunk: table.numbers[rows[chunk], -1:], [slice(None)], threads=1)
    return mean.item(), std.item()


def encoded_labels(table: Table, rows: Array, fitted: Fitted) -> Array:
    """The labels of rows that have one. A class that the training lacked is an error."""
    name, classes = fitted["label_column"], fitted["class_names"]
    if classes is None:
        mean, std = fitted["label_scale"] or (0, 1)
        values: Array = (table.numbers[rows, -1] - mean) / std
        return values.astype(float32)
    if name in table.words:
        words = table.words[name]
        found, places = words.names.to_pylist(), words.at(rows)
        number_of = places_among(classes, words.names, fitted["match_case"])
    else:
        found, places = distinct_labels(table.numbers[rows, -1])
        numbers = {each: number for number, each in enumerate(classes)}
        number_of = np.array([numbers.get(each, UNKNOWN) for each in found])
    labels: Array = number_of.astype(int32)[places]
    if labels[first := labels.argmin()] == UNKNOWN:
        raise table.header.error(
            int(rows[first]),
            f"the training data has no class {quoted(found[places[first]])}; it has"
            f" {some_of(map(quoted, classes))}",
        )
    return labels
