"""A network's metrics on data that it is not trained on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isfinite
from typing import Any, TypeAlias

import numpy as np

from mstrain.core import Tensor
from mstrain.core import random as draws
from mstrain.core.dtypes import Array
from mstrain.core.shapes import Spec
from mstrain.data import Split
from mstrain.data.batches import Batch
from mstrain.nn.losses import divisor_of
from mstrain.train.build.objective import Criterion, Objective
from mstrain.train.confusion import Confusion
from mstrain.train.local_batches import own_batches
from mstrain.train.meaning import class_scores, has_one_each
from mstrain.train.parallel import alone

Reader: TypeAlias = Callable[[Array], Iterator[Batch]]

SCORED_VALUES = 1 << 22
"""The loss sees this many outputs at once, whatever the batch size, so that the result does not
depend on how the samples are cut into batches."""


def evaluate(
    objective: Objective,
    split: Split,
    batch_size: int,
    before_batch: Callable[[], None] = lambda: None,
    confusion: Confusion | None = None,
) -> dict[str, Any]:
    """`loss`, `samples`, and `accuracy` or `rmse`, `mae` and `r2`. None stands for NaN.

    The loss is on the labels as the network learns them; `rmse` and `mae` are in their own units.
    The labels behind `accuracy` are also added to `confusion`.
    """

    def read(rows: Array) -> Iterator[Batch]:
        for batch in own_batches(split, rows, batch_size):
            before_batch()
            yield batch

    with _evaluating(objective), np.errstate(all="ignore"):
        if objective.criterion is None:
            losses = [(objective(*batch), len(batch[0])) for batch in read(np.arange(len(split)))]
            metrics = {"loss": sum(float(loss) * rows for loss, rows in losses) / len(split)}
        else:
            metrics = _scored(objective, split, read, batch_size, confusion)
    numbers = {name: float(value) if isfinite(value) else None for name, value in metrics.items()}
    return {"loss": numbers.pop("loss"), "samples": len(split), **numbers}


def metric_names(criterion: Criterion | None, output: Spec, labels: Spec) -> list[str]:
    """The metrics that `evaluate` gives for such a first output and such labels."""
    if criterion is None:
        return ["loss"]
    errors = _errors(criterion, np.zeros(*output), np.zeros(*labels))
    return ["loss", *(("rmse", "mae", "r2") if "mse" in errors else errors)]


@contextmanager
def _evaluating(objective: Objective) -> Iterator[None]:
    """Every evaluation draws the same random numbers, and takes none from the training."""
    training, counter = objective.training, draws.counter.asnumpy()
    objective.set_train(False)
    draws.counter.set_data(0)
    try:
        yield
    finally:
        draws.counter.set_data(counter)
        objective.set_train(training)


def _scored(
    objective: Objective, split: Split, read: Reader, batch_size: int, confusion: Confusion | None
) -> dict[str, float]:
    criterion, samples = objective.criterion, len(split)
    assert criterion is not None
    assert split.labels is not None
    width = criterion.outputs_per_sample
    group_size = batch_size if width is None else max(1, SCORED_VALUES // max(1, width))
    total, weight = 0.0, 0.0
    means: dict[str, float] = {}
    for start in range(0, samples, group_size):
        rows = np.arange(start, min(start + group_size, samples))
        outputs = _joined([objective.predictor(inputs) for inputs, _ in read(rows)])
        labels = np.asarray(split.labels[rows])
        with alone():  # every rank has all the outputs by now
            loss = float(criterion(*map(Tensor.wrap, (*outputs, labels))))
            divisor = divisor_of(criterion.loss, Tensor.wrap(labels))
        total += loss if divisor is None else loss * float(divisor)
        weight += 0.0 if divisor is None else float(divisor)
        for name, mean in _errors(criterion, outputs[0], labels, confusion).items():
            means[name] = means.get(name, 0.0) + mean * (len(rows) / samples)
    if "mse" in means:
        error, variance = means["mse"], split.labels.var(axis=0, dtype=np.float64).mean()
        unit = criterion.label_unit
        means = {"rmse": error**0.5 * unit, "mae": means["mae"] * unit, "r2": 1 - error / variance}
    return {"loss": total / (weight or 1), **means}


def _joined(results: list[tuple[Tensor, ...]]) -> list[Array]:
    columns = [[each.asnumpy() for each in column] for column in zip(*results, strict=True)]
    return [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in columns]


def _errors(
    criterion: Criterion, output: Array, labels: Array, confusion: Confusion | None = None
) -> dict[str, float]:
    """The means that can be had by holding the first output against the labels."""
    if criterion.classes is None:
        if not has_one_each(output, labels.shape):
            return {}
        errors = output.reshape(labels.shape).astype(np.float64) - labels
        return {"mse": np.square(errors).mean(), "mae": np.abs(errors).mean()}
    if (scores := class_scores(criterion, output, labels.shape)) is None:
        return {}
    predicted = scores.argmax(-1)
    if confusion is not None:
        confusion.add(labels, predicted)
    return {"accuracy": (predicted == labels).mean()}
