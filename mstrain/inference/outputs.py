"""Running a trained network over samples."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mstrain.core import Tensor
from mstrain.core.dtypes import Array
from mstrain.data import Split
from mstrain.data.batches import Batch, batches
from mstrain.errors import RunError, UsageError
from mstrain.inference.load import OpenRun

GROUPED_VALUES = 1 << 18
"""Batches are joined until they hold so many outputs, as small ones are slow to handle."""


def check_predicts(run: OpenRun) -> None:
    if run.model.objective.criterion is None and run.data.label is not None:
        raise UsageError(
            "with `loss: none` this network takes the labels too, and gives a loss and no"
            " prediction; to predict, train it with its loss under `loss`"
        )


def first_outputs(run: OpenRun, split: Split, padded: bool = False) -> Iterator[Array]:
    """Yield the network's first output for all samples, in order, some at a time.

    If `padded`, a short batch is filled up to one of three sizes, so that few graphs serve all.
    """
    predictor, size = run.model.objective.predictor, run.batch_size
    pending: list[Array] = []
    done = 0
    for batch in batches(split, np.arange(len(split)), size):
        rows = len(batch[0])
        inputs = _padded(batch, size) if padded else batch
        output = predictor(*inputs)[0].asnumpy()
        if output.shape[:1] != inputs[0].shape[:1]:
            raise UsageError(
                f"the network gives shape {output.shape} for {len(inputs[0]):,} samples,"
                " and so no prediction for each; make that its first output"
            )
        if np.isnan(output := output[:rows]).any():
            row = done + int(np.argwhere(np.isnan(output))[0, 0])
            raise RunError(f"the network gives NaN for sample {row + 1:,}; check its values")
        pending.append(output)
        done += rows
        if len(pending) * output.size >= GROUPED_VALUES or done == len(split):
            yield np.concatenate(pending)
            pending = []


def _padded(batch: Batch, full: int) -> Batch:
    rows = len(batch[0])
    if (size := next(each for each in (1, full // 8, full) if each >= rows)) == rows:
        return batch
    return tuple(Tensor.wrap(x.array().take(np.arange(size), axis=0, mode="clip")) for x in batch)
