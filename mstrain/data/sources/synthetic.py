"""Made-up data, for trying a network or timing a step."""

from math import prod
from typing import Annotated, TypeAlias

import numpy as np
from annotated_types import Gt

from mstrain.core import register
from mstrain.core.dtypes import Array
from mstrain.data.dataset import Dataset, Split
from mstrain.data.source import Source
from mstrain.errors import UsageError

Size: TypeAlias = Annotated[int, Gt(0)]

MAX_VALUES = 1 << 30
_VALUE_STREAM = 2  # keeps the values independent of everything else that is drawn from the seed


@register("random")
class Random(Source):
    """Standard normal inputs with unrelated labels, drawn from the seed. No evaluation data.

    Labels are one of `classes`, or standard normal of `label_shape`. With `vocabulary`, inputs
    and labels are both tokens of `input_shape`, as a language model takes them.
    """

    def __init__(
        self,
        samples: Size,
        input_shape: tuple[Size, ...],
        classes: Size | None = None,
        label_shape: tuple[Size, ...] | None = None,
        vocabulary: Size | None = None,
    ) -> None:
        if [classes, label_shape, vocabulary].count(None) != 2:
            raise UsageError("give exactly one of `classes`, `label_shape` and `vocabulary`")
        values = samples * (prod(input_shape) + prod(label_shape or ()))
        if values > MAX_VALUES:
            raise UsageError(f"{values:,} values are over the limit of {MAX_VALUES:,}")
        if (choices := classes or vocabulary or 0) > MAX_VALUES:
            raise UsageError(f"{choices:,} classes are over the limit of {MAX_VALUES:,}")
        self.input_shape = (samples, *input_shape)
        self.label_shape = self.input_shape if vocabulary else (samples, *(label_shape or ()))
        self.vocabulary, self.classes = vocabulary, classes or vocabulary

    def load(self, seed: int) -> Dataset:
        generator = np.random.default_rng([seed, _VALUE_STREAM])

        def draw(shape: tuple[int, ...], choices: int | None) -> Array:
            if choices is None:
                return generator.standard_normal(shape, np.float32)
            return generator.integers(choices, size=shape, dtype=np.int32)

        inputs = draw(self.input_shape, self.vocabulary)
        return Dataset(Split(inputs, draw(self.label_shape, self.classes)), classes=self.classes)
