"""The IDX format of MNIST: a type, a rank, big-endian sizes and then the values."""

import gzip
import os
import struct
import zlib
from math import prod
from pathlib import Path

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.errors import UsageError

MAX_BYTES = 1 << 30
PIECE_BYTES = 1 << 20
_UNSIGNED_BYTES = b"\x00\x00\x08"


def read_idx(path: Path, rank: int) -> Array:
    """Read an array of unsigned bytes with `rank` dimensions from a plain or `.gz` file."""
    header = struct.Struct(f">3sB{rank}I")
    is_packed = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if is_packed else path.open("rb") as file:
            kind, found_rank, *shape = header.unpack(file.read(header.size))
            if (kind, found_rank) != (_UNSIGNED_BYTES, rank):
                raise UsageError(f"{path} is not an IDX file of bytes in {rank} dimensions")
            if not 0 < prod(shape) <= MAX_BYTES:
                raise UsageError(
                    f"{path} says it holds {prod(shape):,} bytes; 1 to {MAX_BYTES:,} are allowed"
                )
            if _cannot_have_size(header.size + prod(shape), path, is_packed):
                raise _broken_promise(path, prod(shape))
            content = bytearray()  # grows with what is there, whatever the header says
            while piece := file.read(min(PIECE_BYTES, prod(shape) + 1 - len(content))):
                content += piece
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise UsageError(f"cannot read {path} ({error}); get the file again") from None
    if len(content) != prod(shape):
        raise _broken_promise(path, prod(shape))
    return np.frombuffer(content, np.uint8).reshape(shape)


def _cannot_have_size(size: int, path: Path, is_packed: bool) -> bool:
    """Rule a size out without unpacking. A gzip trailer gives only its last member's size."""
    if not is_packed:
        return path.stat().st_size != size
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(), "little") > size


def _broken_promise(path: Path, size: int) -> UsageError:
    return UsageError(
        f"{path} does not hold the {size:,} bytes that its header promises; get the file again"
    )
