"""A digest of samples that changes when they are edited or reordered."""

from collections.abc import Iterable
from math import ceil

import numpy as np
from xxhash import xxh3_128

from mstrain.core.dtypes import Array
from mstrain.data.columns import Column, chunks, fits_in_memory, row_bytes, take

SAMPLED_BYTES = 1 << 26
"""Of a column that is too large for memory, this much is hashed, in rows spread over all of it."""


def fingerprint(columns: Iterable[Array | Column | bytes]) -> str:
    digest = xxh3_128()
    for column in columns:
        if isinstance(column, bytes):
            digest.update(column)
        elif isinstance(column, Column) and (identity := column.identity()) is not None:
            digest.update(identity)
        else:
            digest.update(str(column.shape).encode())
            for piece in _pieces(column):
                digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _pieces(column: Array | Column) -> Iterable[Array]:
    if not isinstance(column, Column) and fits_in_memory(column):
        return (column[chunk] for chunk in chunks(column))
    # Reading a Column may be slow, so it gets a smaller sample than a mapped array.
    budget = SAMPLED_BYTES // 16 if isinstance(column, Column) else SAMPLED_BYTES
    rows = np.arange(0, len(column), ceil(len(column) * row_bytes(column) / budget))
    return (take(column, rows[chunk]) for chunk in chunks(column, len(rows)))
