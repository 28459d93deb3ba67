"""Tables that are in memory: pandas, Polars or Arrow, or a mapping or list of plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mstrain.core.dtypes import Array
from mstrain.data.io.files import quoted
from mstrain.data.source import IN_MEMORY
from mstrain.data.tables.dialect import Header
from mstrain.data.tables.numbers import (
    Cells,
    Notation,
    are_numbers,
    as_array,
    find_notation,
    parse_numbers,
    trimmed,
)
from mstrain.data.tables.scanning import LARGEST, Table, Words, not_a_number
from mstrain.errors import UsageError


@dataclass(frozen=True)
class Frame(Header):
    """Columns have types here, so only those of text are parsed as a file's cells are."""

    columns: list[Any]
    delimiter = ","

    @property
    def header(self) -> Header:
        return self

    @staticmethod
    def of(data: Any, labels: Any = None, label: str = "") -> Frame:
        """With `labels`, those are the column `label`."""
        columns = _columns(data)
        if labels is not None:
            columns = [*(each for each in columns if each[0] != label), (label, labels)]
        lengths = {len(values) for _, values in columns}
        if len(lengths) != 1 or 0 in lengths:
            raise UsageError("a table needs columns of one length, and at least one row")
        names, values = zip(*columns, strict=True)
        return Frame(IN_MEMORY, [str(name).strip() for name in names], list(values))

    def number_columns(self, names: Sequence[str]) -> list[str]:
        def has_numbers(cells: Cells) -> bool:
            if _is_numeric(cells):
                return bool(cells.null_count < len(cells))
            distinct, counts = pc.value_counts(self._text(cells)).flatten()
            return are_numbers(distinct, as_array(counts))

        return [name for name in names if has_numbers(self._cells(name))]

    def scan(self, numbers: Sequence[str], words: Sequence[str], decimal: str | None) -> Table:
        values = np.empty((len(self.columns[0]), len(numbers)))
        for index, name in enumerate(numbers):
            values[:, index] = self._numbers(name, decimal)
        if (too_large := abs(values) > LARGEST).any():
            row, index = np.argwhere(too_large)[0].tolist()
            cell = str(self._cells(numbers[index])[row].as_py())
            raise self.error(row, not_a_number(cell, numbers[index], Notation(decimal or ".")))
        texts = {name: self._words(name) for name in words}
        return Table(self, Notation(decimal or "."), numbers, values, texts, ends_in_totals=False)

    def _numbers(self, name: str, decimal: str | None) -> Array:
        values = self.columns[self.position(name)]
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf" and values.ndim == 1:
            return values
        if _is_numeric(cells := self._cells(name)):
            return as_array(cells.cast(pa.float64(), safe=False))
        cells = self._text(cells)
        return parse_numbers(cells, find_notation(cells, ",", decimal))

    def _words(self, name: str) -> Words:
        encoded = self._cells(name).dictionary_encode("encode")
        merged = trimmed(self._text(encoded.dictionary)).dictionary_encode()
        return Words(as_array(encoded.indices), as_array(merged.indices), merged.dictionary)

    def _cells(self, name: str) -> Cells:
        values = self.columns[self.position(name)]
        try:
            if not isinstance(values, pa.Array | pa.ChunkedArray):
                values = pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise UsageError(f"the column {quoted(name)} cannot be read: {error}") from None
        cells = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if pa.types.is_nested(cells.type):
            raise UsageError(f"the column {quoted(name)} holds lists or records; flatten it")
        if pa.types.is_dictionary(cells.type):
            return self._text(cells.dictionary).take(cells.indices)
        return self._text(cells) if pa.types.is_string_view(cells.type) else cells

    @staticmethod
    def _text(cells: Cells) -> Cells:
        return cells if cells.type == pa.string() else cells.cast(pa.string())


def _is_numeric(cells: Cells) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(is_kind(cells.type) for is_kind in kinds)


def _columns(data: Any) -> list[tuple[Any, Any]]:
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        return [(name, [row.get(name) for row in data]) for name in names]
    if isinstance(data, Mapping):
        is_row = all(np.ndim(each) == 0 for each in data.values())
        return [(name, [each] if is_row else each) for name, each in data.items()]
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas, whose index is no column
        return [(name, _plain(column)) for name, column in data.items()]
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        table = pa.table(data)
        return list(zip(table.column_names, table.columns, strict=True))
    raise UsageError(
        f"this run takes a table, such as a pandas, Polars or Arrow one, not {type(data).__name__}"
    )


def _plain(series: Any) -> Any:
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
