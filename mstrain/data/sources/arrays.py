"""Data that is already in NumPy arrays."""

from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import Gt

from mstrain.core import register
from mstrain.core.dtypes import INTEGERS, Array, uint8
from mstrain.data.columns import chunks, subset
from mstrain.data.copies import array_copies
from mstrain.data.dataset import Dataset, Fitted, Split
from mstrain.data.fields import INPUT, Field
from mstrain.data.io.array_files import (
    as_inputs,
    as_labels,
    checked_arrays,
    distinct_labels,
    is_binary,
    is_one_hot,
    open_arrays,
)
from mstrain.data.source import EvalFraction, FileSource, Request, SplitRule, inputs_and_labels
from mstrain.data.splits import Samples
from mstrain.errors import UsageError

MAX_CLASSES = 1_000_000
_CHANNELS = (1, 3, 4)


@register("arrays")
class Arrays(FileSource):
    """An .npz with `x` and `y`, or a folder of x.npy and y.npy, which are memory-mapped.

    uint8 samples of two or three axes are pixels from 0 to 255. All else is used as it is,
    divided by `full_scale` if that is set.
    """

    def __init__(
        self,
        path: Path,
        eval_path: Path | None = None,
        eval_fraction: EvalFraction = 0.2,
        full_scale: Annotated[float, Gt(0)] | None = None,
        split: SplitRule = "auto",
        test_path: Path | None = None,
        test_fraction: EvalFraction = 0.0,
    ) -> None:
        super().__init__(path, eval_path, eval_fraction, split, test_path, test_fraction)
        self.full_scale = full_scale

    def provide(self, request: Request) -> Dataset:
        origin = "the data" if request.given else str(self.path)
        if request.given is None:
            (x,), y = open_arrays(self.path)
        else:
            (x,), y = checked_arrays(*inputs_and_labels(request.given.train), ["x"], origin)
        fitted = _fit_inputs(x, self.full_scale)
        fitted |= {"classes": None, "class_names": None, "label_scale": None}
        if y is not None:
            fitted |= _fit_labels(y, request.wants_classes, origin)
            if fitted["class_names"]:
                names = request.with_earlier_classes(fitted["class_names"])
                fitted |= {"class_names": names, "classes": len(names)}
        elif request.labels is not None:
            raise UsageError(
                f"{origin} has no labels for the loss; add `y`, or set `task: autoencoder`"
            )
        inputs = as_inputs(x, Field.read(fitted[INPUT]), f"`x` in {origin}")
        labels = None if y is None else as_labels(y, fitted, origin)
        by_class = fitted["classes"] and labels is not None and labels.ndim == 1
        parts, notes = self.divide_with_copies(
            Samples(len(x), labels if by_class else None),
            request,
            lambda: array_copies(x),
            "a sample",
        )
        train, held, test = (
            Split(subset(inputs, rows), None if labels is None else subset(labels, rows))
            if len(rows)
            else None
            for rows in parts
        )
        assert train is not None
        dataset = Dataset(
            train,
            held,
            fitted["classes"],
            fitted["full_scale"],
            fitted["class_names"] and tuple(fitted["class_names"]),
            fitted=fitted,
            notes=tuple(notes),
            test=test,
            parts=parts,
        )
        return self.completed(dataset, request)


def _fit_inputs(x: Array, full_scale: float | None) -> Fitted:
    shape = x.shape[1:] or (1,)
    if x.dtype == uint8 and len(shape) in (2, 3):
        full_scale = full_scale or 255
        if len(shape) == 2:
            shape = (1, *shape)
        elif shape[2] in _CHANNELS and shape[0] not in _CHANNELS:
            shape = (shape[2], *shape[:2])
    dtype = x.dtype.name if x.dtype in INTEGERS else "int32" if x.dtype.kind in "iu" else "float32"
    field = {"shape": list(shape), "dtype": dtype}
    return {"inputs": {INPUT: field}, INPUT: field, "full_scale": full_scale}


def _fit_labels(y: Array, wants_classes: bool | None, origin: str) -> Fitted:
    single = y.size == len(y)
    as_classes: Fitted = {"label": {"shape": [] if single else list(y.shape[1:]), "dtype": "int32"}}
    as_values: Fitted = {"label": {"shape": list(y.shape[1:]), "dtype": "float32"}}
    if y.dtype.kind in "SU":
        return as_classes | _named_classes(y)
    if wants_classes and is_one_hot(y):
        return {"label": {"shape": [], "dtype": "int32"}, "classes": y.shape[1]}
    if wants_classes is False or (wants_classes is None and y.dtype.kind == "f"):
        return as_values
    if y.ndim == 2 and not single and (y.dtype.kind == "f" or is_binary(y)):
        return as_values  # several yes-or-no labels, or probabilities
    if y.dtype.kind == "f":
        _check_whole(y, origin)
    counts_up = wants_classes or not single or len(np.unique(y)) == int(y.max()) + 1
    if counts_up and y.min() >= 0 and y.max() < MAX_CLASSES:
        return as_classes | {"classes": max(2, int(y.max()) + 1)}
    return as_classes | _named_classes(y) if wants_classes else as_values


def _named_classes(y: Array) -> Fitted:
    names, _ = distinct_labels(y)
    return {"classes": len(names), "class_names": names, "renumbered": True}


def _check_whole(y: Array, origin: str) -> None:
    for chunk in chunks(y):
        values = y[chunk]
        if (broken := np.argwhere(~np.isfinite(values) | (values != np.rint(values)))).size:
            raise UsageError(
                f"sample {chunk.start + broken[0, 0] + 1} of {origin} has the label"
                f" {values[tuple(broken[0])]!s}, but the loss takes classes, which are whole"
                " numbers or names; to predict values, use a loss such as MSELoss"
            )
