"""Everything that a config can say: in words for `list`, and as JSON Schema for editors."""

import inspect
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from mstrain import nn
from mstrain.config.components import Component, Factory
from mstrain.config.initializers import InitializerSpec
from mstrain.config.keys import REQUIRED, Key, Keys, keys_of, mapping_schema
from mstrain.config.network import CellSpec, LossSpec
from mstrain.config.optimization import OptimizerSpec, ScheduleSpec
from mstrain.config.settings import AugmentationSpec, Config, DataSpec
from mstrain.config.tasks import MetricSpec, TaskSpec
from mstrain.config.value_types import Schema
from mstrain.core.dtypes import float32, int32
from mstrain.core.shapes import Spec

INFERRED, NEEDED = "inferred", "required"

_USUAL_INPUTS = Spec((2, 3, 8, 8), float32), Spec((2, 8), int32), Spec((2, 8), float32)


class KeyListing(NamedTuple):
    name: str
    value: str
    default: str
    """As a config spells it, or INFERRED or NEEDED. Empty for a key that may stay unset."""

    def brief(self) -> str:
        if self.default in (INFERRED, NEEDED):
            return f"{self.name} ({self.default})"
        return f"{self.name}={self.default}" if self.default else self.name


class TypeListing(NamedTuple):
    kind: str
    name: str
    summary: str
    keys: list[KeyListing]


def kinds() -> list[type[Component]]:
    """The class of each kind of type."""
    return [
        *(CellSpec, LossSpec, InitializerSpec, OptimizerSpec, ScheduleSpec),
        *(DataSpec, AugmentationSpec, TaskSpec, MetricSpec),
    ]


def list_types() -> list[TypeListing]:
    """Each registered type once, under its own kind."""
    return [
        TypeListing(spec.kind, name, _summary(factory), _own_listing(spec, factory))
        for spec in kinds()
        for name, factory in spec.types().items()
        if getattr(factory, "registry_kind", spec.kind) == spec.kind
    ]


def list_common_keys() -> dict[str, list[KeyListing]]:
    """The keys that every type of a kind takes besides its own."""
    return {spec.kind: _listed(spec.common_keys()) for spec in kinds()}


def json_schema() -> Schema:
    schema: Schema = _in_any_case(exact_schema())
    return schema


def exact_schema() -> Schema:
    """The schema with each name in its one usual spelling."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "mstrain config",
        **mapping_schema(keys_of(Config)),
        "$defs": {spec.kind: spec.schema() for spec in kinds()},
    }


def spelt(default: Any) -> str:
    if default is None:
        return ""
    return default if isinstance(default, str) else json.dumps(default)


def _in_any_case(schema: Any) -> Any:
    """Lists of names stay, for editors to offer. A pattern beside each accepts other cases."""
    if isinstance(schema, list):
        return [_in_any_case(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    words = schema.get("enum", [schema.get("const")])
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        # JSON Schema's regular expressions have no flag for it.
        either = re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", _escaped(words))
        return {"anyOf": [schema, {"type": "string", "pattern": f"^({either})$"}]}
    return {key: _in_any_case(value) for key, value in schema.items()}


def _escaped(words: list[str]) -> str:
    return "|".join(re.escape(word.lower()) for word in words)


def _own_listing(spec: type[Component], factory: Factory) -> list[KeyListing]:
    keys = dict(spec.own_keys(factory))
    if spec is OptimizerSpec and (rate := keys_of(factory).get("learning_rate")):
        keys = {
            "learning_rate": Key(spec.common_keys()["learning_rate"].form, rate.default),
            **keys,
        }
    inferred = _inferred(factory)
    return [
        key._replace(default=INFERRED) if key.name in inferred else key for key in _listed(keys)
    ]


def _inferred(factory: Factory) -> set[str]:
    """The keys that follow from the data or from the run's length."""
    if not isinstance(factory, type) or not issubclass(factory, nn.Cell):
        return set()
    if issubclass(factory, nn.Schedule):
        return {"total_steps"}
    if factory is nn.Embedding:
        return {"vocab_size"}
    for spec in _USUAL_INPUTS:
        with suppress(Exception):  # a cell refuses the inputs that it is not made for
            return {"num_classes", *factory.infer_arguments(spec)}
    return {"num_classes"}


def _listed(keys: Keys) -> list[KeyListing]:
    return [
        KeyListing(
            name, str(key.form), NEEDED if key.default is REQUIRED else spelt(key.written_default())
        )
        for name, key in keys.items()
    ]


def _summary(factory: Factory) -> str:
    text = inspect.cleandoc(factory.__doc__ or "").partition("\n\n")[0]
    # A dataclass without a docstring gets its signature as one.
    return "" if text.startswith(f"{factory.__name__}(") else " ".join(text.split())
