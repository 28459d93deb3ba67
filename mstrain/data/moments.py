"""Means and standard deviations of data that is seen a piece at a time."""

from collections.abc import Callable, Iterable

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.data.prefetch import in_threads

ROUNDING = 1e-12
"""A deviation this small beside the mean is the rounding error of a constant."""


def moments(
    piece: Callable[[slice], Array], chunks: Iterable[slice], threads: int
) -> tuple[Array, Array]:
    """Each column's mean and deviation over all pieces, without NaNs. A constant's deviation is 1.

    A piece is a float64 (rows, columns) array, which gets overwritten.
    """
    summaries = in_threads(lambda chunk: _summary(piece(chunk)), chunks, threads, 2 * threads)
    counts, means, squares = map(np.array, zip(*summaries, strict=True))
    count = np.maximum(counts.sum(0), 1)
    mean = (counts * means).sum(0) / count
    std = np.sqrt((squares + counts * (means - mean) ** 2).sum(0) / count)
    return mean, np.where(std > ROUNDING * abs(mean), std, 1)


def _summary(values: Array) -> tuple[Array, Array, Array]:
    """The count, the mean, and the sum of squares around that mean."""
    gaps = np.nonzero(missing) if (missing := np.isnan(values)).any() else (np.arange(0),) * 2
    count = len(values) - np.bincount(gaps[1], minlength=values.shape[1])
    values[gaps] = 0
    mean = np.einsum("ij->j", values) / np.maximum(count, 1)
    values -= mean
    values[gaps] = 0
    return count, mean, np.einsum("ij,ij->j", values, values)
