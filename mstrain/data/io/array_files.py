"""Array files as samples of a given shape and dtype."""

from math import prod
from pathlib import Path

import numpy as np

from mstrain.core.dtypes import FLOATS, Array, DType, as_dtype, float64, int32
from mstrain.core.shapes import Shape
from mstrain.data.columns import Computed, held_if_small, stored, take
from mstrain.data.dataset import Fitted, Split, check_classes, finite
from mstrain.data.io.files import quoted, some_of
from mstrain.data.io.npy import map_npy, read_npz
from mstrain.errors import UsageError


def is_array_file(path: Path) -> bool:
    return (path / "x.npy").is_file() if path.is_dir() else path.suffix.lower() in (".npy", ".npz")


def open_arrays(path: Path) -> tuple[Array, Array | None]:
    """`x`, and `y` if it is there, from an .npz or a folder. A lone .npy is `x`."""
    if path.is_dir():
        x = map_npy(path / "x.npy")
        y = map_npy(path / "y.npy") if (path / "y.npy").exists() else None
    elif path.suffix.lower() == ".npy":
        x, y = map_npy(path), None
    else:
        arrays = read_npz(path, "x", ["y"])
        x, y = arrays["x"], arrays.get("y")
    if x.dtype.kind in "SU":
        raise UsageError(f"`x` in {path} holds text; give numbers, or use a `csv` table")
    if y is not None and len(y) != len(x):
        raise UsageError(f"{path} has {len(x):,} samples in `x`, but {len(y):,} labels in `y`")
    return x, y


def read_array_file(path: Path, fitted: Fitted) -> Split:
    x, y = open_arrays(path)
    if y is None and x.size == prod(fitted["input"]["shape"]) and len(x) > 1:
        x = x[np.newaxis]  # one sample, saved without an axis for samples
    inputs = held_if_small(as_inputs(x, fitted, path))
    if y is None or "label" not in fitted:
        return Split(inputs)
    try:
        return Split(inputs, as_labels(y, fitted, path))
    except UsageError as error:
        return Split(inputs, label_fault=str(error))


def as_inputs(x: Array, fitted: Fitted, path: Path) -> Computed:
    shape, name = tuple(fitted["input"]["shape"]), f"`x` in {path}"
    if len(shape) == 3 and x.shape[1:] == (*shape[1:], shape[0]) != shape:
        x = np.moveaxis(x, -1, 1)
    return _converted(x, shape, as_dtype(fitted["input"]["dtype"]), name)


def as_labels(y: Array, fitted: Fitted, path: Path) -> Array:
    shape, name = tuple(fitted["label"]["shape"]), f"`y` in {path}"
    if (classes := fitted["classes"]) and not shape and is_one_hot(y):
        y = y.argmax(axis=1)
    elif (known := fitted["class_names"]) and (y.dtype.kind in "SU" or fitted.get("renumbered")):
        y = _numbered(y, known, name)
    elif y.dtype.kind in "SU":
        raise UsageError(f"{name} holds text, but the training's labels were numbers")
    if scale := fitted["label_scale"]:
        y = (y.astype(float64) - scale[0]) / scale[1]
    labels = stored(_converted(y, shape, as_dtype(fitted["label"]["dtype"]), name))
    if classes:
        check_classes(labels, classes, name)
    return labels


def is_one_hot(y: Array) -> bool:
    return y.ndim == 2 and y.shape[1] > 1 and is_binary(y) and bool((y.sum(axis=1) == 1).all())


def is_binary(y: Array) -> bool:
    return y.dtype.kind in "biuf" and bool(((y == 0) | (y == 1)).all())


def distinct_labels(y: Array) -> tuple[list[str], Array]:
    """The names of the distinct labels, in their order, and each sample's place among them."""
    values, places = np.unique(y, return_inverse=True)
    if y.dtype.kind == "S":
        return [each.decode(errors="replace") for each in values.tolist()], places
    return [each if y.dtype.kind == "U" else _number_name(each) for each in values.tolist()], places


def _number_name(value: float) -> str:
    """What a class is called whose label is a number: 1 and 1.0 are the same."""
    return str(int(value)) if float(value).is_integer() else repr(float(value))


def _numbered(y: Array, known: list[str], name: str) -> Array:
    found, places = distinct_labels(y)
    numbers = {each: number for number, each in enumerate(known)}
    if unknown := [each for each in found if each not in numbers]:
        raise UsageError(
            f"{name} has the class {quoted(unknown[0])}, which the training data lacks; it has"
            f" {some_of(map(quoted, known))}"
        )
    numbered: Array = np.array([numbers[each] for each in found], int32)[places]
    return numbered


def _converted(values: Array, shape: Shape, dtype: DType, name: str) -> Computed:
    """Samples may be flat, or differ in axes of size 1. No other shape is guessed at."""
    found = values.shape[1:]
    if found != (prod(shape),) and _squeezed(found) != _squeezed(shape):
        raise UsageError(f"a sample of {name} has the shape {found}, but the training's is {shape}")

    def convert(rows: Array) -> Array:
        given = take(values, rows).reshape(len(rows), *shape)
        with np.errstate(over="ignore", invalid="ignore"):
            result = given.astype(dtype, copy=False)
        if dtype in FLOATS:
            return finite(result, rows, name)
        if given.dtype != dtype and (changed := np.argwhere(result != given)).size:
            raise UsageError(
                f"sample {rows[changed[0, 0]] + 1} of {name} holds {given[tuple(changed[0])]!s},"
                f" but these must be whole numbers that fit {dtype}"
            )
        return result

    return Computed(len(values), convert)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
