"""Readers and JSON Schemas for config values, derived from type annotations."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import numpy as np
from pydantic import (
    AfterValidator,
    AllowInfNan,
    BeforeValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)
from pydantic_core import PydanticCustomError

from mstrain.config.located import Entry
from mstrain.config.suggestions import advice
from mstrain.core import Tensor
from mstrain.core.dtypes import as_dtype
from mstrain.ops.arguments import LARGEST_SETTING

Schema: TypeAlias = dict[str, Any]

FloatName: TypeAlias = Literal["float16", "bfloat16", "float32", "float64"]

_CONTAINERS: dict[Any, Any] = {
    tuple: tuple,
    list: list,
    Sequence: list,
    Iterable: list,
    dict: dict,
    Mapping: dict,
}


@dataclass(frozen=True, eq=False)
class Form:
    """How to read a value, and its JSON Schema. `Annotated[T, form]` gives a key its own form."""

    read: Callable[[Entry], Any]
    schema: Callable[[], Schema]

    def __str__(self) -> str:
        return describe(self.schema())


def form_of(annotation: Any) -> Form | None:
    """Return the form for an annotation, or None if YAML cannot express the type."""
    for note in getattr(annotation, "__metadata__", ()):
        if isinstance(note, Form):
            return note
    if annotation in (str, str | None):
        return TEXT
    if _writable(annotation) is None:
        return None
    return Form(partial(read_as, annotation), partial(schema_of, annotation))


def read_as(annotation: Any, entry: Entry) -> Any:
    """Convert the entry to the annotated type. A single value counts as a list of one."""
    if (item := _item_type(annotation)) is not None:
        items = [_as_typed(each) for each in entry.items()] if item is str else entry.items()
        entry = replace(entry, value=items)
    try:
        return _adapter(annotation).validate_python(entry.plain(), context=entry)
    except ValidationError as error:
        raise _mismatch(entry, error, _adapter(annotation).json_schema()) from None


def schema_of(annotation: Any) -> Schema:
    schema = _adapter(annotation).json_schema()
    if _item_type(annotation) is None:
        return schema
    return {"anyOf": [schema, schema.get("items", {})], "title": describe(schema)}


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_writable(annotation))


def _item_type(annotation: Any) -> Any:
    """Return T if the annotation is a sequence of T of any length."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _item_type(arguments[0])
    if origin in (Union, UnionType):
        options = [option for option in arguments if option is not NoneType]
        return _item_type(options[0]) if len(options) == 1 else None
    return arguments[0] if _CONTAINERS.get(origin) is list or ... in arguments else None


def _as_typed(entry: Entry) -> Entry:
    """Keep scalars as they were typed, since a name such as `007` only looks like a number."""
    return replace(entry, value=entry.text) if isinstance(entry.value, int | float) else entry


def choose(entry: Entry, choices: Collection[str], expected: str) -> str:
    """Return the choice that the entry names, in any letter case."""
    word = entry.word(expected).strip()
    for choice in choices:
        if choice.lower() == word.lower():
            return choice
    raise entry.mismatch(expected, advice(word, choices))


TEXT = Form(lambda entry: entry.word("text"), lambda: {"type": "string"})
PATH_TEXT = Form(lambda entry: str(entry.path()), lambda: {"type": "string", "title": "a path"})


def describe(schema: Schema) -> str:
    """Describe a JSON Schema in words."""
    if "title" in schema:
        return str(schema["title"])
    if "anyOf" in schema or "enum" in schema or "const" in schema:
        return _either(_options(schema))
    if schema.get("type") == "array":
        return _describe_list(schema)
    nouns = {
        "integer": "a whole number",
        "number": "a number",
        "string": "text",
        "boolean": "true or false",
        "object": "a mapping",
    }
    bounds = {
        "exclusiveMinimum": "above",
        "minimum": "from",
        "exclusiveMaximum": "below",
        "maximum": "up to",
    }
    limits = [f"{words} {schema[key]:g}" for key, words in bounds.items() if key in schema]
    return f"{nouns.get(schema.get('type', ''), 'any value')} {' and '.join(limits)}".rstrip()


def _options(schema: Schema) -> list[str]:
    if "enum" in schema or "const" in schema:
        return [str(choice) for choice in schema.get("enum") or [schema["const"]]]
    if "anyOf" in schema and "title" not in schema:
        # Beside a list of text, it goes without saying that one item will do.
        items = [_options(each["items"]) for each in schema["anyOf"] if "items" in each]
        options = [words for option in schema["anyOf"] for words in _options(option)]
        return [each for each in options if each != "text" or not any(each in x for x in items)]
    return [describe(schema)]


def _describe_list(schema: Schema) -> str:
    parts = schema.get("prefixItems") or [schema.get("items", {})]
    item = _either([describe(part) for part in parts])
    length = ""
    if most := schema.get("maxItems"):
        length = f"{most} " if schema.get("minItems") == most else f"up to {most} "
    plural = re.sub(r"\ban? ((whole )?(number|list|mapping|path))\b", r"\1s", item)
    return f"a list of {length}{'values' if item == 'any value' else plural}"


def _either(options: list[str]) -> str:
    *others, last = dict.fromkeys(options)
    return f"{', '.join(others)} or {last}" if others else last


def _mismatch(entry: Entry, error: ValidationError, schema: Schema) -> Exception:
    """Return the error for the value. For a list, it shows only the first wrong item."""
    position = next(iter(error.errors()[0]["loc"]), None)
    if isinstance(entry.value, list) and isinstance(position, int) and "items" in schema:
        entry, schema = replace(entry.value[position], key=entry.key), schema["items"]
        expected = _describe_list({"items": schema})
    else:
        expected = describe(schema)
    if too_large := [each["msg"] for each in error.errors() if each["type"] == "too_large"]:
        return entry.mismatch(expected, f"; {too_large[0]}")
    choices = [str(each) for one in schema.get("anyOf", [schema]) for each in one.get("enum", ())]
    return entry.mismatch(expected, advice(entry.text, choices, list_all=False))


def _writable(annotation: Any) -> Any:
    """Return the annotation without the types that YAML cannot express."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return _writable_union(arguments)
    if origin is Annotated:
        # Bounds go next to the type that they limit, where pydantic puts them in the schema.
        if (inner := _writable(arguments[0])) is None:
            return None
        base, *notes = get_args(inner) if get_origin(inner) is Annotated else (inner,)
        return Annotated[(base, *arguments[1:], *notes)]
    if origin is Literal:
        return Annotated[annotation, BeforeValidator(lambda text: _match_choice(text, arguments))]
    if origin in _CONTAINERS:
        parts = tuple(... if part is ... else _writable(part) for part in arguments)
        if None in parts:
            return None
        return _CONTAINERS[origin][parts] if parts else _CONTAINERS[origin]
    return _SIMPLE.get(origin)


def _writable_union(options: tuple[Any, ...]) -> Any:
    # A null deletes its key, so None is never a value. A tensor is the last resort.
    plain = [_writable(option) for option in options if option not in (NoneType, Tensor)]
    if kept := [option for option in plain if option is not None]:
        return reduce(operator.or_, kept)
    return _SIMPLE[Tensor] if Tensor in options else None


def _match_choice(value: Any, choices: tuple[Any, ...]) -> Any:
    """Match a choice, ignoring letter case and underscores: `HeNormal` is `he_normal`."""
    if not isinstance(value, str):
        return value
    spellings = {str(choice).lower().replace("_", ""): choice for choice in choices}
    return spellings.get(value.lower().replace("_", ""), value)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    return value


def _within_float32(value: float) -> float:
    if abs(value) > LARGEST_SETTING:
        raise PydanticCustomError("too_large", "float32 holds numbers up to 3.4e38")
    return value


def _located(value: Any, info: ValidationInfo) -> Path:
    assert isinstance(info.context, Entry)
    return Entry.of(value, info.context.location).path()


_Number: TypeAlias = Annotated[float, AllowInfNan(False), AfterValidator(_within_float32)]
_SIMPLE: dict[Any, Any] = {
    Any: Any,
    bool: bool,
    str: str,
    int: Annotated[int, BeforeValidator(_not_boolean)],
    float: Annotated[_Number, BeforeValidator(_not_boolean)],
    Path: Annotated[
        Path, BeforeValidator(_located), WithJsonSchema({"type": "string", "title": "a path"})
    ],
    Tensor: Annotated[list[_Number], AfterValidator(lambda values: Tensor(values))],
}
_SIMPLE[np.dtype] = Annotated[_writable(FloatName), AfterValidator(as_dtype)]
