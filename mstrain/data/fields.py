"""The named arrays that make up a sample: one or more inputs, and a label."""

from __future__ import annotations

from typing import Any, NamedTuple

from mstrain.core.dtypes import DType, as_dtype
from mstrain.core.shapes import Shape, Spec

INPUT, LABEL = "input", "label"
"""The names of a lone input and of the label."""
KEPT = "kept"
"""The key under which a source's `read` finds the columns to copy to predictions."""
IGNORED = -100
"""The class of a pixel or token that is neither trained on nor scored."""


class Field(NamedTuple):
    shape: Shape
    """Of one sample."""
    dtype: DType
    choices: int | None = None
    """If the field holds ids, how many there are. They count from 0."""

    def spec(self, rows: int) -> Spec:
        return Spec((rows, *self.shape), self.dtype)

    def written(self) -> dict[str, Any]:
        choices = {} if self.choices is None else {"choices": int(self.choices)}
        return {"shape": list(self.shape), "dtype": self.dtype.name, **choices}

    @staticmethod
    def read(written: dict[str, Any]) -> Field:
        return Field(tuple(written["shape"]), as_dtype(written["dtype"]), written.get("choices"))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
