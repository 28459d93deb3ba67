"""YAML text to entries.

PyYAML finds the structure. The tree is built here, from its events, so that limits hold before
anything is expanded, nothing is constructed from a tag, and scalars follow YAML 1.2: `1e-8` is a
number, `010` is ten and `no` is a word.
"""

from __future__ import annotations

import gc
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mstrain.config.located import Entry, Location, Scalar
from mstrain.errors import UsageError

MAX_BYTES = 4 << 20
MAX_VALUES = 250_000
MAX_DEPTH = 64
MAX_TEXT = 4096

_WORDS: dict[str, Scalar] = {"": None, "~": None, "null": None, "true": True, "false": False}
_DIGITS = "[0-9]{1,30}(?:_[0-9]{1,30}){0,9}"
_INTEGER = re.compile(f"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_MERGE_KEY = "<<"
_NO_BREAK_SPACE = "this line has a no-break space, as from a web page; use plain spaces"
_LIKELY_CAUSES = {
    rb" *\t": "this line is indented with a tab, which YAML forbids; use spaces",
    rb"[^#]*\xc2\xa0": _NO_BREAK_SPACE,
    rb"```": "this line is a Markdown fence; remove it",
}
"""Likely causes of a syntax error, by how the line starts."""
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # PyYAML can be built without libyaml


def parse_file(path: Path) -> Entry:
    """Parse a YAML file. Raise OSError if it cannot be read."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    location = Location(str(path), 1, path.parent)
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the {MAX_BYTES >> 20} MB that a config may have")
    return parse(content, location)


def parse(content: bytes, location: Location) -> Entry:
    """Parse one YAML document. If `location` has no line, every entry gets it unchanged."""
    composer = _Composer(yaml.parse(content, _Loader), location)
    collects = gc.isenabled()
    gc.disable()  # it would walk the growing tree again and again, and free nothing
    try:
        return composer.document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, content, composer) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position)
        raise composer.place_at(line).error(f"{error.reason}; save the file as UTF-8") from None
    finally:
        if collects:
            gc.enable()


class _Anchored(NamedTuple):
    entry: Entry
    values: int
    characters: int
    depth: int


class _Composer:
    def __init__(self, events: Iterator[Any], location: Location) -> None:
        self._events, self._location = events, location
        self._anchors: dict[str, _Anchored] = {}
        self._values = self._characters = self._deepest = 0

    def place_at(self, line_index: int) -> Location:
        source, line, folder = self._location
        if line is not None and line != line_index + 1:  # the values of one line share a location
            self._location = Location(source, line_index + 1, folder)
        return self._location

    def document(self) -> Entry:
        found = Entry(None, self._location)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                entry = self._node(event, depth=0)
                if found.value is None:
                    found = entry
                elif entry.value is not None:
                    raise entry.location.error("a second document starts here; remove the `---`")
        return found

    def _node(self, event: Any, depth: int) -> Entry:
        location = self.place_at(event.start_mark.line)
        if isinstance(event, yaml.AliasEvent):
            if (anchored := self._anchors.get(str(event.anchor))) is None:
                raise location.error(
                    f"no finished anchor is called `{event.anchor}`;"
                    " put quotes around text that starts with `*`"
                )
            self._count(anchored.values, anchored.characters, depth + anchored.depth, location)
            return anchored.entry
        if event.tag is not None:
            raise location.error(f"YAML tags are not allowed; remove `{event.tag}`")
        if (length := len(getattr(event, "value", ""))) > MAX_TEXT:
            raise location.error(
                f"this value has over {MAX_TEXT:,} characters; is a quote left open?"
            )
        if isinstance(event, yaml.ScalarEvent):  # nearly all that a long config holds
            self._count(1, length, depth, location)
            entry = Entry(
                event.value if event.style else _scalar(event.value), location, event.value
            )
            if event.anchor:
                self._anchors[event.anchor] = _Anchored(entry, 1, length, 0)
            return entry
        values, characters = self._values, self._characters
        deepest_before, self._deepest = self._deepest, depth
        self._count(1, length, depth, location)
        if isinstance(event, yaml.SequenceStartEvent):
            entry = Entry(list(self._children(depth + 1)), location)
        else:
            entry = Entry(self._mapping(depth + 1), location)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(
                entry, self._values - values, self._characters - characters, self._deepest - depth
            )
        self._deepest = max(self._deepest, deepest_before)
        return entry

    def _children(self, depth: int) -> Iterator[Entry]:
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield self._node(event, depth)

    def _mapping(self, depth: int) -> dict[str, Entry]:
        own: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        children = self._children(depth)
        for key, value in zip(children, children, strict=True):
            name = key.word("a key").strip()
            if key.text.startswith("\xa0") or ":\xa0" in name:
                raise key.location.error(_NO_BREAK_SPACE)
            if name == _MERGE_KEY:
                for source in value.items():
                    if not isinstance(source.value, dict):
                        raise key.location.error("`<<` merges mappings, such as `<<: *defaults`")
                    merged |= {k: v for k, v in source.value.items() if k not in merged}
            elif (earlier := own.get(name.lower())) is not None:
                raise key.location.error(f"`{name}` is already set at {earlier.location}; keep one")
            else:
                own[name.lower()] = Entry(value.value, key.location, value.text, name)
        return merged | own

    def _count(self, values: int, characters: int, depth: int, location: Location) -> None:
        self._values += values
        self._characters += characters
        if depth > self._deepest:
            self._deepest = depth
        if self._values > MAX_VALUES:
            raise location.error(f"the config has over {MAX_VALUES:,} values, aliases included")
        if self._characters > MAX_BYTES:
            raise location.error(
                f"the config has over {MAX_BYTES >> 20} MB of text, aliases included"
            )
        if depth > MAX_DEPTH:
            raise location.error(f"the config is nested more than {MAX_DEPTH} levels deep")


def _scalar(text: str) -> Scalar:
    if _FLOAT.fullmatch(text):
        return int(text) if "." not in text and _INTEGER.fullmatch(text) else float(text)
    return _WORDS.get(text.lower(), text)


def _syntax_error(error: yaml.MarkedYAMLError, content: bytes, composer: _Composer) -> UsageError:
    line = error.problem_mark.line if error.problem_mark else 0
    start = error.context_mark.line if error.context_mark else line
    lines = content.splitlines()
    for suspect in line, start:
        for pattern, cause in _LIKELY_CAUSES.items():
            if re.match(pattern, b"".join(lines[suspect : suspect + 1])):
                return composer.place_at(suspect).error(cause)
    for suspect, text in enumerate(lines[:line]):  # YAML reads on, and stumbles at the next key
        if re.match(rb"[ -]*\w+:\xc2\xa0", text):
            return composer.place_at(suspect).error(_NO_BREAK_SPACE)
    message = f"not valid YAML: {error.problem}"
    if "alias" in (error.context or ""):
        message += "; put quotes around text that starts with `*`"
    elif start != line:
        message += f" ({error.context} that starts on line {start + 1})"
    return composer.place_at(line).error(message)
