"""One pass over a table's rows, a block at a time, which turns its cells into arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mstrain.core.dtypes import Array, float32, float64, int32
from mstrain.data.columns import Spool, chunks
from mstrain.data.io.files import quoted
from mstrain.data.prefetch import on_all_cores
from mstrain.data.tables.blocks import Block, Blocks
from mstrain.data.tables.dialect import PADDING, Dialect, Header
from mstrain.data.tables.numbers import (
    Cells,
    Notation,
    as_array,
    find_notation,
    is_number,
    parse_numbers,
    trimmed,
)
from mstrain.errors import UsageError

SURVEYED_ROWS = 5000
LARGEST = float(np.finfo(float32).max)
_TOTALS = r"(?i)^((grand )?total[es]?|sum(me|ma)?|gesamt(summe)?|totaal):?$"


class Words(NamedTuple):
    """A text column. The cell of a row is `names[places[codes[row]]]`."""

    codes: Array
    places: Array
    names: Cells
    """Distinct and trimmed. The empty one stands for missing cells."""
    marks: Sequence[str] = ()
    """Those that were found and made empty."""

    def at(self, rows: Array | slice) -> Array:
        found: Array = self.places.take(self.codes[rows])
        return found

    def counts(self, rows: Array | None = None) -> Array:
        """How often each name occurs, in these rows or in all."""
        total = np.zeros(len(self.places), np.intp)
        for chunk in chunks(self.codes, None if rows is None else len(rows)):
            total += np.bincount(
                self.codes[chunk if rows is None else rows[chunk]], None, len(total)
            )
        return np.bincount(self.places, total, len(self.names)).astype(np.intp)

    def survey(self) -> tuple[Cells, Array]:
        """The names of some rows spread over the column, and how often each is among them."""
        rows = slice(None, None, max(1, len(self.codes) // SURVEYED_ROWS))
        places, counts = np.unique(self.at(rows), return_counts=True)
        return self.names.take(places), counts

    def strings(self, rows: Array) -> Array:
        """The rows' cells, as Python's strings."""
        return as_array(self.names.take(self.at(rows)))

    def blanked(self, marks: Sequence[str]) -> Words:
        """With the cells that are one of the marks made empty."""
        if len(self.names) < SURVEYED_ROWS and set(marks).isdisjoint(self.names.to_pylist()):
            return self
        is_mark = pc.is_in(self.names, pa.array(marks, self.names.type))
        if not is_mark.true_count:
            return self
        merged = pc.if_else(is_mark, "", self.names).dictionary_encode()
        found = [*filter(None, self.names.filter(is_mark).to_pylist())]
        return Words(self.codes, as_array(merged.indices)[self.places], merged.dictionary, found)


@dataclass(frozen=True)
class Table:
    header: Header
    notation: Notation
    number_names: Sequence[str]
    numbers: Array
    """float64, with a column for each of `number_names`, and NaN where a cell is missing."""
    words: dict[str, Words]
    ends_in_totals: bool

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def number_places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.number_names)}

    def column(self, name: str) -> Array:
        return self.numbers[:, self.number_places[name]]

    def blanked(self, marks: Sequence[str], own_marks: Mapping[str, Sequence[str]]) -> Table:
        words = {name: x.blanked(own_marks.get(name, marks)) for name, x in self.words.items()}
        return replace(self, words=words)

    def stray(self, name: str, flagged: Array, fault: str) -> UsageError:
        """The error for the first cell of a text column whose name is flagged."""
        words = self.words[name]
        row = int(flagged[words.at(slice(None))].argmax())
        [cell] = words.strings(np.array([row]))
        return self.header.error(row, f"{quoted(cell)} in the column {quoted(name)} {fault}")


class Rows(Protocol):
    """A table that has not been converted yet."""

    @property
    def header(self) -> Header: ...

    @property
    def delimiter(self) -> str: ...

    def first_cells(self, name: str) -> Cells:
        """Return the start of a column, as texts or as numbers."""

    def scan(
        self,
        numbers: Sequence[str],
        words: Sequence[str],
        decimal: str | None,
        missing: Sequence[str] = (),
    ) -> Table:
        """Return the named columns. `missing` are marks among numbers; words stay as written."""


class CsvRows:
    def __init__(self, dialect: Dialect, decimal: str | None = None) -> None:
        self.header, self.delimiter, self._decimal = dialect, dialect.delimiter, decimal
        self._begun: Blocks | None = None

    def first_cells(self, name: str) -> Cells:
        self._begun = self._begun or Blocks(self.header)
        return self._begun.first.column(self.header.position(name))

    def scan(
        self,
        numbers: Sequence[str],
        words: Sequence[str],
        decimal: str | None,
        missing: Sequence[str] = (),
    ) -> Table:
        blocks, self._begun = self._begun or Blocks(self.header), None
        return _scan(blocks, numbers, words, decimal or self._decimal, missing)


def _scan(
    blocks: Blocks,
    number_names: Sequence[str],
    word_names: Sequence[str],
    decimal: str | None,
    missing: Sequence[str],
) -> Table:
    dialect, expected = blocks.dialect, blocks.estimated_rows()
    at_numbers, at_words = ([*map(dialect.position, names)] for names in (number_names, word_names))
    sampled = pa.chunked_array(blocks.sample.select(at_numbers).columns, pa.string())
    notation = find_notation(sampled, dialect.delimiter, decimal)._replace(missing=missing)
    convert = partial(_converted, at_numbers=at_numbers, at_words=at_words, notation=notation)
    dictionaries: list[list[Cells]] = []
    offsets, rows = np.zeros(len(at_words), int32), 0
    with (
        Spool((len(at_numbers),), float64, expected) as numbers,
        Spool((len(at_words),), int32, expected) as codes,
    ):
        for block in on_all_cores(convert, blocks):
            if block.stray is not None:
                row, column, cell = block.stray
                raise dialect.error(rows + row, not_a_number(cell, number_names[column], notation))
            numbers.append(block.numbers)
            codes.append(block.codes + offsets)
            dictionaries.append(block.dictionaries)
            offsets += np.array([len(each) for each in block.dictionaries], int32)
            rows, last = rows + len(block.numbers), block.cells
        all_numbers, all_codes = numbers.finish(), codes.finish()
    words = {
        name: _merged(all_codes[:, index], [each[index] for each in dictionaries])
        for index, name in enumerate(word_names)
    }
    return Table(
        dialect, notation, number_names, all_numbers, words, rows > 2 and _ends_in_totals(last)
    )


class _Converted(NamedTuple):
    cells: Block
    numbers: Array
    codes: Array
    dictionaries: list[Cells]
    stray: tuple[int, int, str] | None
    """The row, column and text of the first cell that should be a number and is not."""


def _converted(
    block: Block, at_numbers: list[int], at_words: list[int], notation: Notation
) -> _Converted:
    numbers = np.empty((len(block), len(at_numbers)))
    for index, position in enumerate(at_numbers):
        numbers[:, index] = parse_numbers(block.column(position), notation)
    stray = None
    if (too_large := (numbers > LARGEST) | (numbers < -LARGEST)).any():
        row, column = np.argwhere(too_large)[0].tolist()
        stray = row, column, block.column(at_numbers[column])[row].as_py()
    encoded = [block.column(each).dictionary_encode("encode") for each in at_words]
    codes = np.empty((len(block), len(at_words)), int32)
    for index, each in enumerate(encoded):
        codes[:, index] = as_array(each.indices)
    return _Converted(block, numbers, codes, [each.dictionary for each in encoded], stray)


def _merged(codes: Array, dictionaries: list[Cells]) -> Words:
    names = pa.concat_arrays([trimmed(each).cast(pa.large_string()) for each in dictionaries])
    encoded = names.dictionary_encode()
    # A column of its own is quicker to go through than one among the others.
    codes = codes if isinstance(codes, np.memmap) else np.ascontiguousarray(codes)
    return Words(codes, as_array(encoded.indices), encoded.dictionary)


def not_a_number(cell: str, name: str, notation: Notation) -> str:
    found = f"{quoted(cell)} in the column {quoted(name)}"
    if not is_number(pa.array([cell]))[0]:
        return (
            f"{found} is not a number, as the other cells are; correct it, leave it empty, or list"
            " it under `missing`. If the column holds categories, list that under `categorical`"
        )
    readings = (parse_numbers(pa.array([cell]), Notation(mark))[0] for mark in ".,")
    if min(map(abs, readings)) <= LARGEST:
        if notation.settled:
            return f"{found} does not have the decimal mark {notation.decimal!r} of other cells"
        return (
            f"{found} can be read in two ways, and the first rows do not show which; set `decimal`"
            " to `point` or `comma`"
        )
    return f"{found} is too large for float32; correct it"


def _ends_in_totals(block: Block) -> bool:
    """Whether the last row starts with such a word, which is no category of that column."""
    filled = (each for each in block.columns if (each[-1].as_py() or "").strip(PADDING))
    if (column := next(filled, None)) is None:
        return False
    totals = as_array(pc.match_substring_regex(trimmed(column), _TOTALS))
    return bool(totals[-1] and totals.sum() == 1)
