"""The optimizer, its learning rates and the loss scale, as a config describes them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from annotated_types import Ge, Gt, MinLen

from mstrain.config.components import Component
from mstrain.config.keys import keys_of, mapping_schema, read_settings
from mstrain.config.located import Entry
from mstrain.config.value_types import Form, choose, read_as, schema_of

Rate: TypeAlias = Annotated[float, Ge(0)]
Scale: TypeAlias = Annotated[float, Gt(0)]


@dataclass(frozen=True, kw_only=True)
class ScheduleSpec(Component):
    kind: ClassVar[str] = "schedule"
    supplied: ClassVar[frozenset[str]] = frozenset({"steps_per_epoch"})


LearningRate: TypeAlias = float | list[float] | ScheduleSpec


def _read_learning_rate(entry: Entry) -> LearningRate:
    is_name = isinstance(entry.value, str) and entry.value[:1].isalpha()
    if is_name or isinstance(entry.value, dict):
        return ScheduleSpec.read(entry)
    if entry.value == []:
        raise entry.mismatch(str(_LEARNING_RATE))
    rate: LearningRate = read_as(list[Rate] if isinstance(entry.value, list) else Rate, entry)
    return rate


_LEARNING_RATE = Form(
    _read_learning_rate,
    lambda: {
        "anyOf": [schema_of(Rate), schema_of(list[Rate]), ScheduleSpec.form().schema()],
        "title": "a number, a list with one number a step, or a schedule",
    },
)


@dataclass(frozen=True)
class DynamicScale:
    """An overflow divides the scale by `factor`; `window` clean steps in a row multiply it."""

    type: Literal["dynamic"] = "dynamic"
    init: Annotated[float, Ge(1)] = 65536.0
    factor: Annotated[float, Gt(1)] = 2.0
    window: Annotated[int, Gt(0)] = 2000


def _read_loss_scale(entry: Entry) -> float | DynamicScale:
    if isinstance(entry.value, dict):
        return read_settings(DynamicScale, entry, "`loss_scale`")
    if isinstance(entry.value, str) and entry.value[:1].isalpha():
        choose(entry, ["dynamic"], "a number or `dynamic`")
        return DynamicScale()
    return float(read_as(Scale, entry))


_LOSS_SCALE = Form(
    _read_loss_scale,
    lambda: {
        "anyOf": [schema_of(Scale), {"const": "dynamic"}, mapping_schema(keys_of(DynamicScale))],
        "title": "a number, dynamic, or a mapping with init, factor and window",
    },
)


@dataclass(frozen=True)
class Group:
    """Settings for the parameters whose names match a pattern in `params`."""

    entry: Entry = field(repr=False, compare=False)
    params: Annotated[list[str], MinLen(1)]
    lr: Annotated[LearningRate | None, _LEARNING_RATE] = None
    weight_decay: Rate | None = None


_GROUPS = Form(
    lambda entry: tuple(read_settings(Group, item, "a group") for item in entry.items()),
    lambda: {
        "type": "array",
        "items": mapping_schema(keys_of(Group)) | {"required": ["params"]},
        "title": "a list of mappings with params, lr and weight_decay",
    },
)


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec(Component):
    kind: ClassVar[str] = "optimizer"
    supplied: ClassVar[frozenset[str]] = frozenset({"params", "parameters"})

    learning_rate: Annotated[LearningRate | None, _LEARNING_RATE] = None
    loss_scale: Annotated[float | DynamicScale | None, _LOSS_SCALE] = None
    groups: Annotated[tuple[Group, ...] | None, _GROUPS] = None

    def build(self, *supplied: Any, **replaced: Any) -> Any:
        # A plugin that keeps the base class's constructor takes the learning rate first.
        if name := next(filter(self.takes, sorted(self.supplied)), None):
            return super().build(**dict(zip([name], supplied, strict=False)), **replaced)
        return super().build(*supplied, **replaced)
