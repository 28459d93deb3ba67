"""A constructor's arguments as the keys of a mapping."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from mstrain.config.located import Entry, Location, habit_advice
from mstrain.config.signatures import named_arguments
from mstrain.config.suggestions import NEARLY_THE_SAME, advice, nearest
from mstrain.config.value_types import PATH_TEXT, Form, Schema, describe, form_of
from mstrain.core import Tensor
from mstrain.errors import UsageError

REQUIRED: Any = inspect.Parameter.empty

Settings = TypeVar("Settings")

FORMS_BY_TYPE: dict[Any, Form] = {}
"""Forms for annotations that name classes of our own, such as `Cell`."""


class Key(NamedTuple):
    form: Form
    default: Any = REQUIRED

    def written_default(self) -> Any:
        """The default in YAML's types, or None if YAML cannot express it."""
        if self.default is REQUIRED or (written := plain(self.default)) is None:
            return None
        try:
            same = plain(self.form.read(Entry.of(written, Location("default")))) == written
        except UsageError:
            same = False
        return written if same else None


Keys: TypeAlias = Mapping[str, Key]


class UnknownKeyError(UsageError):
    """A mapping has a key that is not one of its arguments."""

    def __init__(self, item: Entry, owner: str, keys: Collection[str]) -> None:
        self._item, self._owner, self._keys = item, owner, keys
        super().__init__(str(self.with_location_advice({})))

    def with_location_advice(self, homes: Mapping[str, str]) -> UsageError:
        """Return the error with advice on where the key belongs, given each key's dotted path."""
        item = self._item
        return item.location.error(f"{self._owner} has no key `{item.key}`{self._way_out(homes)}")

    def _way_out(self, homes: Mapping[str, str]) -> str:
        key, keys = self._item.key, self._keys
        if self._item.value is None:  # a comma or a colon has split the mapping elsewhere
            if hint := habit_advice(f"0,{key}" if key.isdigit() else key):
                return hint
            if any(mark in key for mark in ":="):
                return "; write `key: value`, with a space after the colon"
        guess = nearest(key, keys, NEARLY_THE_SAME)
        if not guess and (home := homes.get(key.lower())):
            parent = home.rpartition(".")[0]
            return f"; it belongs {f'under `{parent}`' if parent else 'at the top level'}"
        guess = guess or nearest(key, keys) or homes.get(nearest(key, homes, NEARLY_THE_SAME) or "")
        if guess:
            return f"; did you mean `{guess}`?"
        return advice(key, keys) if keys else "; remove it"


def keys_of(factory: Callable[..., Any]) -> Keys:
    """Return those arguments of a class or function that can be written in YAML."""
    return _keys_of(factory)


@cache
def _keys_of(factory: Callable[..., Any]) -> Keys:
    keys = {}
    for parameter, annotation in named_arguments(factory):
        is_path = parameter.name == "path" or parameter.name.endswith("_path")
        if is_path and annotation in (Any, str, str | None):
            keys[parameter.name] = Key(PATH_TEXT, parameter.default)
        elif form := FORMS_BY_TYPE.get(annotation) or form_of(annotation):
            keys[parameter.name] = Key(form, parameter.default)
    return keys


def read_keys(
    entry: Entry, keys: Keys, owner: str, ignored: Collection[str] = ()
) -> dict[str, Any]:
    """Validate and return the values that the mapping sets, in the order of `keys`."""
    if not isinstance(entry.value, dict):
        raise entry.mismatch(f"a mapping with the keys of {owner}")
    known = {*map(str.lower, keys), *ignored}
    for spelling, item in entry.value.items():
        if spelling not in known:
            raise UnknownKeyError(item, owner, keys)
    found = {name: entry.get(name.lower()) for name in keys}
    return {name: keys[name].form.read(item) for name, item in found.items() if item is not None}


def require(entry: Entry, keys: Keys, given: Collection[str], owner: str) -> None:
    for name, key in keys.items():
        if key.default is REQUIRED and name not in given:
            raise entry.location.error(f"{owner} needs `{name}`: {key.form}")


def read_settings(cls: Callable[..., Settings], entry: Entry, owner: str) -> Settings:
    """Build a dataclass from a mapping. A field named `entry` receives the mapping itself."""
    keys = keys_of(cls)
    values = read_keys(entry, keys, owner)
    require(entry, keys, values, owner)
    if "entry" in inspect.signature(cls).parameters:
        values["entry"] = entry
    return cls(**values)


def mapping_schema(keys: Keys) -> Schema:
    """Return the JSON Schema. Keys are optional, for `extends`, and may be null, to delete them."""
    properties = {}
    for name, key in keys.items():
        schema = key.form.schema()
        properties[name] = {"anyOf": [schema, {"type": "null"}], "description": describe(schema)}
        if (default := key.written_default()) is not None:
            properties[name]["default"] = default
    return {"type": "object", "properties": properties, "additionalProperties": False}


def plain(value: Any) -> Any:
    """Convert a validated value back to YAML's types. Return None if that is impossible."""
    if hasattr(value, "written"):
        return value.written()
    if is_dataclass(value):
        fields = {name: plain(getattr(value, name)) for name in keys_of(type(value))}
        return {name: written for name, written in fields.items() if written is not None}
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, Path | np.dtype):
        return str(value)
    return value if isinstance(value, bool | int | float | str) else None
