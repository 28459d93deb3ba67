"""A config's values, each with the file and line where it was written."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike, fspath
from os.path import abspath, expanduser, realpath
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mstrain.errors import UsageError

Scalar: TypeAlias = bool | int | float | str | None

_HABITS = {
    r"\(.*|[^(]*\)": "lists take square brackets, as in [3, 3]",
    r"[-+]?\d+(,\d+)+(\.\d+)?": "numbers take a decimal point and no commas",
    "None": "write `null` to leave a key out",
}
"""Spellings from other languages that mean something else in YAML."""


class Location(NamedTuple):
    source: str
    """A file, or the override that gave the value."""
    line: int | None = None
    folder: Path = Path()
    """The folder against which relative paths are resolved."""

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self}: {message}")


@dataclass(frozen=True, slots=True)
class Entry:
    """One value. Mappings are keyed in lower case; each of their entries keeps its own spelling."""

    value: dict[str, Entry] | list[Entry] | Scalar
    location: Location
    text: str = ""
    """A scalar as it was typed, for names such as `007` that only look like numbers."""
    key: str = ""
    former_types: tuple[str, ...] = ()
    """The `type` of its mapping when it was written, and any that overrides have replaced since."""

    @staticmethod
    def of(value: Any, location: Location, key: str = "") -> Entry:
        """Convert a Python value of mappings, lists and scalars to an entry."""
        if hasattr(value, "tolist"):  # arrays and tensors
            value = value.tolist()
        if isinstance(value, Mapping):
            entries = (Entry.of(item, location, str(name)) for name, item in value.items())
            return Entry({entry.key.lower(): entry for entry in entries}, location, key=key)
        if isinstance(value, list | tuple):
            return Entry([Entry.of(item, location) for item in value], location, key=key)
        if isinstance(value, PathLike):
            value = fspath(value)
        elif isinstance(value, np.dtype):
            value = value.name
        return Entry(value, location, str(value), key)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {entry.key: entry.plain() for entry in self.value.values()}
        if isinstance(self.value, list):
            return [entry.plain() for entry in self.value]
        return self.value

    def get(self, key: str) -> Entry | None:
        """Return the entry under `key`, if this is a mapping in which it is set and not null."""
        entry = self.value.get(key) if isinstance(self.value, dict) else None
        return None if entry is None or entry.value is None else entry

    def location_of(self, key: str) -> Location:
        """Return where `key` is set, or else where this mapping starts."""
        return (self.get(key) or self).location

    def expanded(self, key: str) -> Entry:
        """Return the entry as a mapping. A scalar is short for `{key: scalar}`."""
        if isinstance(self.value, dict | list | None):
            return self
        return replace(self, value={key: replace(self, key=key, former_types=())})

    def items(self) -> list[Entry]:
        """Return the entries of a list. A single value counts as a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def word(self, expected: str) -> str:
        """Return the scalar as it was typed."""
        if isinstance(self.value, dict | list | None) or not self.text.strip():
            raise self.mismatch(expected)
        return self.text

    def path(self) -> Path:
        """Return the absolute path. As in a shell, links are followed before `..` applies."""
        return Path(abspath(Path(realpath(self.location.folder), self.written_path("a path"))))

    def written_path(self, expected: str) -> str:
        if "\0" in (text := self.word(expected)):
            raise self.mismatch(expected)
        return expanduser(text)

    def mismatch(self, expected: str, advice: str = "") -> UsageError:
        subject = f"`{self.key}` must be" if self.key else "expected"
        advice = habit_advice(self.text) or advice
        return self.location.error(f"{subject} {expected}, not {self._shown()}{advice}")

    def _shown(self) -> str:
        if self.value is None:
            return "an empty value"
        if isinstance(self.value, bool | int | float):
            return self.text
        brief = reprlib.Repr()
        brief.maxlevel, brief.maxstring = 2, 60
        return brief.repr(self.plain())


def habit_advice(text: str) -> str:
    """Return a hint for an error message, if the text uses another language's syntax."""
    return next((f"; {fix}" for habit, fix in _HABITS.items() if re.fullmatch(habit, text)), "")
