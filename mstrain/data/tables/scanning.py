"""One pass over a table's rows, a block at a time, which turns its cells into arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mstrain.core.dtypes import Array, float32, float64, int32
from mstrain.data.columns import Column, Computed, Spool, chunks, held_if_small
from mstrain.data.fingerprint import fingerprint
from mstrain.data.io.files import quoted
from mstrain.data.prefetch import on_all_cores
from mstrain.data.tables.blocks import Block, Blocks
from mstrain.data.tables.dialect import PADDING, Dialect, Header
from mstrain.data.tables.numbers import (
    Cells,
    Notation,
    are_numbers,
    as_array,
    find_notation,
    is_number,
    parse_numbers,
    trimmed,
)

LARGEST = float(np.finfo(float32).max)
_TOTALS = r"(?i)^((grand )?total[es]?|sum(me|ma)?|gesamt(summe)?|totaal):?$"


class Words(NamedTuple):
    """A text column. The cell of a row is `names[places[codes[row]]]`."""

    codes: Array
    places: Array
    names: Cells
    """Distinct and trimmed. The empty one stands for all missing cells."""

    def at(self, rows: Array | slice) -> Array:
        found: Array = self.places.take(self.codes[rows])
        return found

    def counts(self, rows: Array | None = None) -> Array:
        """How often each name occurs, in these rows or in all."""
        total = np.zeros(len(self.names), np.intp)
        for chunk in chunks(self.codes, None if rows is None else len(rows)):
            total += np.bincount(self.at(chunk if rows is None else rows[chunk]), None, len(total))
        return total

    def first_row(self, flagged: Array) -> int:
        """The first row whose name is flagged."""
        return int(flagged[self.at(slice(None))].argmax())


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

    def fingerprint(self) -> str:
        """Of the cells as they were read, which are the same on every machine."""
        columns: list[Array | Column | bytes] = [self.numbers]
        for words in self.words.values():
            columns += [
                held_if_small(Computed(len(self), words.at)),
                words.names.buffers()[-1].to_pybytes(),
            ]
        return fingerprint(columns)


class Rows(Protocol):
    """A table that has not been converted yet."""

    @property
    def header(self) -> Header: ...

    @property
    def delimiter(self) -> str: ...

    def number_columns(self, names: Sequence[str]) -> list[str]:
        """Return those of the columns that seem to hold numbers."""

    def scan(self, numbers: Sequence[str], words: Sequence[str], decimal: str | None) -> Table:
        """Return the named columns of all rows that are not blank."""


class CsvRows:
    def __init__(self, dialect: Dialect) -> None:
        self.header, self.delimiter = dialect, dialect.delimiter
        self._begun: Blocks | None = None

    def number_columns(self, names: Sequence[str]) -> list[str]:
        self._begun = Blocks(self.header)
        return _number_columns(self._begun, names)

    def scan(self, numbers: Sequence[str], words: Sequence[str], decimal: str | None) -> Table:
        blocks, self._begun = self._begun or Blocks(self.header), None
        return _scan(blocks, numbers, words, decimal)


def _number_columns(blocks: Blocks, names: Sequence[str]) -> list[str]:
    """Those of the columns whose first rows are numbers."""
    found = []
    for name in names:
        column = blocks.sample.column(blocks.dialect.position(name)).drop_null()
        try:
            is_numbers = bool(np.isfinite(as_array(column.cast(pa.float64()))).any())
        except pa.ArrowInvalid:
            distinct, counts = pc.value_counts(column).flatten()
            is_numbers = are_numbers(distinct, as_array(counts))
        if is_numbers:
            found.append(name)
    return found


def _scan(
    blocks: Blocks, number_names: Sequence[str], word_names: Sequence[str], decimal: str | None
) -> Table:
    dialect, expected = blocks.dialect, blocks.estimated_rows()
    at_numbers, at_words = ([*map(dialect.position, names)] for names in (number_names, word_names))
    sampled = pa.chunked_array(blocks.sample.select(at_numbers).columns, pa.string())
    notation = find_notation(sampled, dialect.delimiter, decimal)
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
    return Words(codes, as_array(encoded.indices), encoded.dictionary)


def not_a_number(cell: str, name: str, notation: Notation) -> str:
    found = f"{quoted(cell)} in the column {quoted(name)}"
    if not is_number(pa.array([cell]))[0]:
        return (
            f"{found} is not a number, as the other cells are; correct it, or leave it empty. If"
            " the column holds categories, list it under `categorical` before training"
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
    column = next(each for each in block.columns if (each[-1].as_py() or "").strip(PADDING))
    totals = as_array(pc.match_substring_regex(trimmed(column), _TOTALS))
    return bool(totals[-1] and totals.sum() == 1)
