"""IDX files whose size is not the one in their header."""

import gzip
import struct

import pytest

from mstrain.data.io.idx import read_idx
from mstrain.errors import UsageError

HEADER = b"\0\0\x08\x01" + struct.pack(">I", 100_000)


def test_a_packed_file_that_holds_more_is_refused_unread(tmp_path):
    packed = bytearray(gzip.compress(HEADER + bytes(100_001), compresslevel=0))
    packed[len(packed) // 2 : -8] = b""  # reading on would find the file cut short
    (tmp_path / "a.gz").write_bytes(packed)
    with pytest.raises(UsageError, match="does not hold the 100,000 bytes"):
        read_idx(tmp_path / "a.gz", 1)


@pytest.mark.parametrize("padding", [0, 1, 512])
def test_a_file_that_is_packed_in_parts_is_read_whole(tmp_path, padding):
    parts = gzip.compress(HEADER + bytes(60_000)) + gzip.compress(b"\1" * 40_000)
    (tmp_path / "a.gz").write_bytes(parts + bytes(padding))
    assert read_idx(tmp_path / "a.gz", 1).sum() == 40_000
