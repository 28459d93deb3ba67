"""What a run's JSON files must hold for commands to rely on them. Other keys are let through."""

from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt

_ABSENT: Any = None
"""The default of a key that may be left out, but may not be null."""


class _Record(BaseModel, strict=True, defer_build=True):
    pass


class _Column(_Record):
    shape: list[NonNegativeInt]
    dtype: str


class _Data(_Record):
    input: _Column
    label: _Column = _ABSENT
    classes: NonNegativeInt | None
    class_names: list[str] | None
    label_scale: list[float] | None
    full_scale: float | None


class Manifest(_Record):
    steps: PositiveInt
    samples: dict[str, NonNegativeInt]
    data: _Data


class _Evaluation(_Record, extra="allow"):
    __pydantic_extra__: dict[str, float | None]
    samples: NonNegativeInt


class _Best(_Record):
    epoch: int
    eval: _Evaluation


class Summary(_Record):
    steps: PositiveInt
    skipped_steps: NonNegativeInt
    stopped_early: bool
    seconds: float
    samples_per_second: float
    train: dict[str, float | None]
    eval: _Evaluation = _ABSENT
    best: _Best = _ABSENT
