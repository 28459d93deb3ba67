"""A table's feature columns as the network's input: numbers, then dates, then one-hot text."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from mstrain.core.dtypes import Array, float32, int32
from mstrain.data.columns import Column, Computed, chunks, held_if_small, take
from mstrain.data.dataset import Fitted
from mstrain.data.fields import INPUT
from mstrain.data.io.files import counted, quoted, some_of
from mstrain.data.moments import moments
from mstrain.data.prefetch import cores
from mstrain.data.tables import dates
from mstrain.data.tables.categories import UNKNOWN, fit_categories, places_among
from mstrain.data.tables.numbers import as_array
from mstrain.data.tables.raw_inputs import CATEGORIES, NUMBERS
from mstrain.data.tables.scanning import Table
from mstrain.errors import UsageError

MAX_CATEGORIES = 1000


class Features:
    """The feature columns of one table. Its number columns start with `fitted["numbers"]`."""

    def __init__(self, table: Table, fitted: Fitted) -> None:
        self._table, self._fitted = table, fitted
        self._days: dict[str, Array] = {}
        self.date_orders: dict[str, bool | None] = {}
        for name, day_first in fitted["dates"].items():
            self._days[name], self.date_orders[name] = _days(table, name, day_first)

    @classmethod
    def fit(
        cls,
        table: Table,
        names: Sequence[str],
        rows: Array,
        categorical: Collection[str],
        fitted: Fitted,
    ) -> Features:
        """Learn from these rows how to encode the named columns, and add that to `fitted`."""
        text = {name: table.words[name] for name in names if name in table.words}
        fitted["numbers"] = [name for name in names if name not in text]
        fitted["dates"] = {
            name: fitted["day_first"]
            for name, words in text.items()
            if name not in categorical and dates.are_dates(words.names, words.counts())
        }
        fitted["categories"] = {
            name: fit_categories(table, name, rows, fitted["match_case"], MAX_CATEGORIES)
            for name in text
            if name not in fitted["dates"]
        }
        features = cls(table, fitted)
        mean, std = moments(
            lambda chunk: features._values(rows[chunk]), chunks(table.numbers, len(rows)), cores()
        )
        fitted.update(dates=features.date_orders, mean=mean.tolist(), std=std.tolist())
        if not len(mean) and not any(fitted["categories"].values()):
            raise UsageError(f"{table.header.path} has no column to learn from")
        return features

    @property
    def choices(self) -> int:
        """How many ids the field of categories has. Each column has one for an unknown category."""
        return sum(len(each) + 1 for each in self._fitted["categories"].values())

    def encoded(self, rows: Array) -> dict[str, Array | Column]:
        """One matrix or, for a network that asks for them, the numbers and the categories' ids."""
        fitted, places = self._fitted, self._places()
        mean, std = np.array(fitted["mean"]), np.array(fitted["std"])
        sizes = np.array([len(each) for each in fitted["categories"].values()], np.intp)
        starts = sizes.cumsum() - sizes

        def numbers(chosen: Array) -> Array:
            values = self._values(rows[chosen])
            values -= mean
            values /= std
            np.copyto(values, 0, where=np.isnan(values))
            with np.errstate(over="ignore"):
                return values.astype(float32)

        def found(chosen: Array) -> Iterator[Array]:
            for name, place_of in places.items():
                yield place_of.take(self._table.words[name].at(rows[chosen]))

        def ids(chosen: Array) -> Array:
            firsts = starts + np.arange(1, len(sizes) + 1)
            return np.asarray(np.column_stack([*found(chosen)]) + firsts, int32)

        def matrix(chosen: Array) -> Array:
            inputs = np.zeros((len(chosen), width := len(mean) + sizes.sum()), float32)
            inputs[:, : len(mean)] = numbers(chosen)
            for start, each in zip(starts + len(mean), found(chosen), strict=True):
                cells = np.arange(len(chosen)) * width + start + each
                inputs.reshape(-1)[cells[each != UNKNOWN]] = 1
            return inputs

        makers = {INPUT: matrix}
        if fitted.get("as_fields"):
            makers = ({NUMBERS: numbers} if len(mean) else {}) | (
                {CATEGORIES: ids} if places else {}
            )
        return {name: held_if_small(Computed(len(rows), make)) for name, make in makers.items()}

    def notes(self, rows: Array) -> list[str]:
        """What had to be filled in, in these rows."""
        names = [*self._fitted["numbers"], *self._days]
        gaps = np.zeros(len(names), np.intp)
        for chunk in chunks(self._table.numbers, len(rows)):
            if (missing := np.isnan(self._values(rows[chunk]))).any():
                gaps += missing.sum(axis=0)
        empty, unknown = {}, {}
        for name, place_of in self._places().items():
            words = self._table.words[name]
            counts, is_empty = words.counts(rows), as_array(pc.equal(words.names, ""))
            empty[name] = counts[is_empty & (place_of != UNKNOWN)].sum()
            unknown[name] = counts[place_of == UNKNOWN].sum()
        return [
            *_note("Filled {} with the training mean", dict(zip(names, gaps, strict=True))),
            *_note("Gave {} the category for missing text", empty),
            *_note(
                "Set {} to no category, as training had theirs rarely or never", unknown, "cell"
            ),
        ]

    def _values(self, rows: Array) -> Array:
        """The numbers and dates, as a new float64 array."""
        numbers = take(self._table.numbers, rows)[:, : len(self._fitted["numbers"])]
        days = [day_of[self._table.words[name].at(rows)] for name, day_of in self._days.items()]
        return np.column_stack([numbers, *days]) if days else np.ascontiguousarray(numbers)

    def _places(self) -> dict[str, Array]:
        return {
            name: places_among(known, self._table.words[name].names, self._fitted["match_case"])
            for name, known in self._fitted["categories"].items()
        }


def _days(table: Table, name: str, day_first: bool | None) -> tuple[Array, bool | None]:
    """The day of each of the column's names, and whether days come first, if that is known."""
    words = table.words[name]
    readings = {order: dates.days(words.names, order) for order in (True, False)}
    strays = {order: np.isinf(days) for order, days in readings.items()}
    best = min(strays, key=lambda order: (strays[order].sum(), order != day_first))
    differing = (readings[True] != readings[False]) & ~np.isnan(readings[True])
    if strays[best].any():
        flagged, fault = strays[best], "is not a date, as the other cells are; correct it"
    elif day_first is None and differing.any() and not strays[not best].any():
        flagged = differing
        fault = "may have the day or the month first; set `day_first` to true or false"
    else:
        return readings[best], best if differing.any() else day_first
    row = words.first_row(flagged)
    cell = words.names[words.at(slice(row, row + 1))[0]].as_py()
    raise table.header.error(row, f"{quoted(cell)} in the column {quoted(name)} {fault}")


def _note(sentence: str, counts: dict[str, int], noun: str = "empty cell") -> list[str]:
    if not (total := int(sum(counts.values()))):
        return []
    columns = some_of(f"{count:,} in {quoted(name)}" for name, count in counts.items() if count)
    return [f"{sentence.format(counted(total, noun))}: {columns}"]
