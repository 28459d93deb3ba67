"""MindSpore's `.ckpt`: a protobuf message of repeated entries, then perhaps a checksum.

An entry (field 1) has a name (1) and a tensor (2). A tensor has dims (1), a type name (2) and
little-endian row-major bytes (3). A large tensor spans consecutive entries of one name.
"""

import os
import zlib
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from math import prod
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from mstrain.core.dtypes import SUPPORTED, Array
from mstrain.core.shapes import Shape
from mstrain.errors import UsageError

Stored: TypeAlias = dict[str, Array | str]
"""The contents of a weights file, by name."""

MAX_ENTRIES, MAX_RANK, MAX_NAME_BYTES = 50_000, 32, 4096
SLICE_BYTES = 512 << 20
CHECKSUM_MARK, CHECKSUM_BYTES = b"crc_num", 10

# A key is the field's number times 8, plus 0 for a number or 2 for bytes after their length.
_ENTRY = _NAME = 1 * 8 + 2
_TENSOR = _TYPE = 2 * 8 + 2
_CONTENT = _MAP_TENSOR = 3 * 8 + 2
_DIM = 1 * 8

_TYPE_NAMES = {
    dtype: dtype.name.title().replace("Uint", "UInt").replace("Bfloat", "BFloat")
    for dtype in SUPPORTED
}
_DTYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}
_TEXT, _TEXT_ENCODING = "str", "utf-32-le"


class _Entry(NamedTuple):
    name: str
    dims: Shape
    type: str
    content: range
    """The offsets of the tensor's bytes in the file."""


class _Reader:
    """Checks every length against the enclosing message before allocating anything."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def entries(self, end: int) -> Iterator[_Entry]:
        position = 0
        while position < end:
            self._file.seek(position)
            position = self._field(_ENTRY, end)
            name = self._word(self._field(_NAME, position))
            yield self._tensor(name, position)

    def _tensor(self, name: str, entry_end: int) -> _Entry:
        if (key := self._number(entry_end)) == _MAP_TENSOR:
            raise UsageError(f"`{name}` is a MapParameter, which mstrain does not have")
        if key != _TENSOR or self._end_of_field(entry_end) != entry_end:
            raise self._damaged()
        dims: list[int] = []
        while (key := self._number(entry_end)) == _DIM and len(dims) < MAX_RANK:
            dims.append(self._number(entry_end))
        if key != _TYPE:
            raise self._damaged()
        type_name = self._word(self._end_of_field(entry_end))
        if self._field(_CONTENT, entry_end) != entry_end:
            raise self._damaged()
        return _Entry(name, tuple(dims), type_name, range(self._file.tell(), entry_end))

    def _field(self, key: int, end: int) -> int:
        if self._number(end) != key:
            raise self._damaged()
        return self._end_of_field(end)

    def _end_of_field(self, end: int) -> int:
        length = self._number(end)
        if length > (left := end - self._file.tell()):
            raise UsageError(
                f"it is cut short or damaged: a part claims {length:,} bytes where {left:,} remain"
            )
        return self._file.tell() + length

    def _number(self, end: int) -> int:
        value = 0
        for shift in range(0, 7 * min(10, end - self._file.tell()), 7):
            (byte,) = self._file.read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise self._damaged()

    def _word(self, end: int) -> str:
        if (length := end - self._file.tell()) > MAX_NAME_BYTES:
            raise self._damaged()
        return self._file.read(length).decode(errors="replace")

    def _damaged(self) -> UsageError:
        return UsageError(
            f"it is damaged, encrypted or not MindSpore's (at byte {self._file.tell():,})"
        )


def read_ckpt(file: BinaryIO) -> Stored:
    end, checksum = _body_and_checksum(file)
    entries = list(islice(_Reader(file).entries(end), MAX_ENTRIES + 1))
    if len(entries) > MAX_ENTRIES:
        raise UsageError(f"it holds more than the limit of {MAX_ENTRIES:,} tensors")
    stored: Stored = {}
    for name, parts in groupby(entries, key=lambda entry: entry.name):
        if name in stored:
            raise UsageError(f"it holds `{name}` twice")
        stored[name] = _value(file, list(parts))
    if checksum is not None and checksum != _checksum(file, end):
        raise UsageError("it is damaged: its checksum does not match")
    return stored


def _body_and_checksum(file: BinaryIO) -> tuple[int, int | None]:
    size = file.seek(0, os.SEEK_END)
    end = file.seek(max(0, size - len(CHECKSUM_MARK) - CHECKSUM_BYTES))
    if file.read(len(CHECKSUM_MARK)) == CHECKSUM_MARK:
        return end, int.from_bytes(file.read(), "big")
    return size, None


def _checksum(file: BinaryIO, end: int) -> int:
    file.seek(0)
    checksum = 0
    while block := file.read(min(1 << 20, end - file.tell())):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _value(file: BinaryIO, parts: list[_Entry]) -> Array | str:
    name, dims, type_name, _ = parts[0]
    size = sum(len(part.content) for part in parts)
    if type_name == _TEXT:
        return _content(file, parts, size).tobytes().decode(_TEXT_ENCODING, "replace").rstrip("\0")
    if (dtype := _DTYPES.get(type_name)) is None:
        raise UsageError(f"`{name}` has the type {type_name}, which mstrain does not have")
    shape = () if dims == (0,) and size else dims  # early releases wrote a scalar so
    if prod(shape) * dtype.itemsize != size or prod(filter(None, shape)) >= 1 << 59:
        raise UsageError(f"`{name}` claims to be {type_name} of shape {dims} in {size:,} bytes")
    return _content(file, parts, size).view(dtype).reshape(shape)


def _content(file: BinaryIO, parts: list[_Entry], size: int) -> Array:
    content, start = np.zeros(size, np.uint8), 0
    for part in parts:
        file.seek(part.content.start)
        start += file.readinto(content[start : start + len(part.content)].data)  # type: ignore[attr-defined]
    return content


def write_ckpt(file: BinaryIO, stored: Mapping[str, Array | str], with_checksum: bool) -> None:
    checksum = 0
    for name, value in stored.items():
        if isinstance(value, str):
            dims: Shape = (0,)
            type_name, content = _TEXT, (value or "\0").encode(_TEXT_ENCODING)
        else:
            dims, type_name, content = value.shape, _TYPE_NAMES[value.dtype], value.tobytes()
        header = b"".join(_number(_DIM) + _number(size) for size in dims)
        header += _field(_TYPE, type_name.encode())
        for start in range(0, len(content) or 1, SLICE_BYTES):
            tensor = header + _field(_CONTENT, content[start : start + SLICE_BYTES])
            entry = _field(_ENTRY, _field(_NAME, name.encode()) + _field(_TENSOR, tensor))
            file.write(entry)
            checksum = zlib.crc32(entry, checksum) if with_checksum else 0
    if with_checksum:
        file.write(CHECKSUM_MARK + checksum.to_bytes(CHECKSUM_BYTES, "big"))


def _field(key: int, content: bytes) -> bytes:
    return _number(key) + _number(len(content)) + content


def _number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _number(value >> 7)
