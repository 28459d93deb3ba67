"""Batches of texts that are no longer than they need to be, in a few lengths.

A run's `buckets` say that the first axis of every input varies, and ends in padding where the
input `mask` is 0. Each length is compiled once.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from itertools import groupby

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.data.columns import Column, Computed, chunks, take
from mstrain.data.dataset import Fitted, Split
from mstrain.data.fields import LABEL

BUCKETS, MASK = "buckets", "mask"
MOST_BUCKETS, STEP = 6, 8
LEAST_SAVING = 3000
"""A further length must save this many tokens an epoch, to repay its compiling in a few."""


def fit_buckets(lengths: Array, longest: int) -> list[int]:
    """Choose lengths one by one, each to save the most padding. The last is `longest`."""
    rounded = np.minimum(-(-lengths.clip(1) // STEP) * STEP, longest)
    sizes, counts = np.unique(rounded, return_counts=True)

    def tokens(buckets: list[int]) -> int:
        ordered = np.sort(buckets)
        return int(ordered[ordered.searchsorted(sizes)] @ counts)

    chosen = [int(sizes[-1])]
    while len(chosen) < MOST_BUCKETS:
        best = min(([*chosen, size] for size in sizes.tolist()), key=tokens)
        if tokens(chosen) - tokens(best) < LEAST_SAVING:
            break
        chosen = best
    return sorted({*chosen, longest})


def bucket_lengths(split: Split, fitted: Fitted) -> Array | None:
    """Return the length to which each sample may be cut, or None if lengths do not vary."""
    if BUCKETS not in fitted:
        return None
    masks, buckets = split.fields[MASK], np.array(fitted[BUCKETS])
    lengths = np.concatenate([np.count_nonzero(masks[each], axis=1) for each in chunks(masks)])
    return buckets[buckets.searchsorted(lengths)]


def grouped(order: Array, lengths: Array, batch_size: int) -> Array:
    """Rearrange a random order into batches of one length, or nearly, which come at random.

    The longest goes first, so that all other lengths run in the memory of its step.
    """
    ranked = order[lengths[order].argsort(kind="stable")]
    full = len(order) // batch_size
    shuffled = order[order < full]  # itself a random order of the batches
    turns = shuffled[(shuffled != full - 1).argsort(kind="stable")]
    batches = ranked[: full * batch_size].reshape(full, batch_size)
    return np.concatenate([batches[turns].reshape(-1), ranked[full * batch_size :]])


def by_length(
    split: Split, lengths: Array | None, rows: Array, batch_size: int
) -> Iterator[tuple[Split, Array]]:
    """Yield the split as cut to each length, with its share of `rows`, as positions among them.

    Only the last share may end in a short batch.
    """
    if lengths is None:
        yield split, np.arange(len(rows))
        return
    order = lengths[rows].argsort(kind="stable")
    batches = np.split(order, range(batch_size, len(order), batch_size))
    for length, alike in groupby(batches, lambda batch: int(lengths[rows[batch[-1]]])):
        yield narrowed(split, length), np.concatenate(list(alike))


def narrowed(split: Split, length: int) -> Split:
    def cut(column: Array | Column) -> Column:
        return Computed(len(column), lambda rows: take(column, rows)[:, :length].copy())

    part = copy(split)
    part.fields = {name: x if name == LABEL else cut(x) for name, x in split.fields.items()}
    part.inputs = next(iter(part.fields.values()))
    return part
