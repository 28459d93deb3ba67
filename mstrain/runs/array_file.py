"""Safetensors files, written and read a piece at a time.

The safetensors library holds a whole file in memory, twice over when it writes. For a checkpoint
that would be more than the training itself takes.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TypeAlias

import numpy as np

from mstrain.core.dtypes import SUPPORTED, Array, DType, bfloat16, bool_, uint8
from mstrain.core.shapes import Shape

PIECE_BYTES = 1 << 22
SNAPSHOT_BYTES = 1 << 24
"""A snapshot up to this size stays in memory."""

_CODES = {each: f"{each.kind.upper()}{8 * each.itemsize}" for each in SUPPORTED}
_CODES |= {bfloat16: "BF16", bool_: "BOOL"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH, _METADATA = struct.Struct("<Q"), "__metadata__"

Reader: TypeAlias = Callable[[int, int], bytes]
"""Takes an offset in a file and a number of bytes."""


@dataclass(frozen=True)
class StoredArray:
    """An array that is read from its file when it is needed."""

    read: Reader
    offset: int
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


Arrays: TypeAlias = Mapping[str, Array | StoredArray]


def pieces(array: Array | StoredArray) -> Iterator[bytes | memoryview]:
    """Yield the array's bytes in row-major order, however it lies in memory."""
    if isinstance(array, StoredArray):
        for start in range(0, array.nbytes, PIECE_BYTES):
            yield array.read(array.offset + start, min(PIECE_BYTES, array.nbytes - start))
        return
    for rows in row_blocks(array):
        yield np.ascontiguousarray(rows).reshape(-1).view(uint8).data


def row_blocks(array: Array) -> Iterator[Array]:
    if array.nbytes <= PIECE_BYTES:
        yield array
    elif array[0].nbytes > PIECE_BYTES:
        for row in array:
            yield from row_blocks(row)
    else:
        step = PIECE_BYTES // array[0].nbytes
        yield from (array[start : start + step] for start in range(0, len(array), step))


def is_finite(array: Array, may_be_infinite: bool = False) -> bool:
    """Check that all values are finite, without allocating a mask as large as the array."""
    is_sound = (lambda rows: ~np.isnan(rows)) if may_be_infinite else np.isfinite
    return all(is_sound(rows).all() for rows in row_blocks(array))


def write_arrays(
    file: IO[bytes], arrays: Arrays, metadata: Mapping[str, str] | None = None
) -> None:
    # The widest types go first, so that every array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name))
    header: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name in names:
        array = arrays[name]
        span = [end, end := end + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(_LENGTH.pack(len(text)) + text)
    for name in names:
        for piece in pieces(arrays[name]):
            file.write(piece)


def open_arrays(path: Path) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """Return the file's arrays and its metadata. Raise ValueError if it is not whole."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="np"):  # this checks the header against the file
            return _index(partial(_read_path, path))
    except (SafetensorError, KeyError) as error:
        raise ValueError(error) from None


def _read_path(path: Path, offset: int, count: int) -> bytes:
    with path.open("rb") as file:
        return _read(file, offset, count)


def _read(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _index(read: Reader) -> tuple[dict[str, StoredArray], dict[str, str]]:
    (length,) = _LENGTH.unpack(read(0, _LENGTH.size))
    header, start = json.loads(read(_LENGTH.size, length)), _LENGTH.size + length
    metadata = header.pop(_METADATA, None) or {}
    arrays = {
        name: StoredArray(
            read, start + each["data_offsets"][0], tuple(each["shape"]), _DTYPES[each["dtype"]]
        )
        for name, each in header.items()
    }
    return arrays, metadata


class Snapshot:
    """A copy of some arrays. A large one lies in a nameless file in `folder`, and not in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._file = SpooledTemporaryFile(SNAPSHOT_BYTES, dir=str(folder) if folder else None)  # noqa: SIM115
        self.arrays: dict[str, StoredArray] = {}

    def replace(self, arrays: Arrays) -> None:
        self._file.seek(0)
        write_arrays(self._file, arrays)
        self.arrays, _ = _index(partial(_read, self._file))

    def close(self) -> None:
        self._file.close()
