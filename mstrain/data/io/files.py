"""Finding the user's files, and reporting those that cannot be read."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mstrain.errors import UsageError

SHOWN_ITEMS = 8
SHOWN_CHARACTERS = 40
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


class Listing(NamedTuple):
    names: list[str]
    """Paths below the folder, with slashes, in order."""
    others: list[str]
    """The files that have another suffix."""


def files_in(folder: Path, endings: Collection[str]) -> Listing:
    """List the files at any depth, except hidden ones and the operating system's own."""
    listing, wanted = Listing([], []), tuple(endings)
    pending: list[tuple[str, frozenset[Path]]] = [("", frozenset())]
    while pending:
        prefix, above = pending.pop()
        if (real := (folder / prefix).resolve()) in above:
            continue  # a link back up
        with reading(folder / prefix), os.scandir(folder / prefix) as entries:
            for entry in entries:
                if _is_clutter(name := entry.name.lower()):
                    continue
                if entry.is_dir():
                    pending.append((f"{prefix}{entry.name}/", above | {real}))
                else:
                    found = listing.names if name.endswith(wanted) else listing.others
                    found.append(prefix + entry.name)
    return Listing(sorted(listing.names), sorted(listing.others))


def folders_in(folder: Path) -> dict[str, Path]:
    """Return the direct subfolders that are not hidden, by their names in lower case."""
    with reading(folder):
        inside = {each.name.lower(): each for each in folder.iterdir() if each.is_dir()}
    return {name: each for name, each in inside.items() if not _is_clutter(name)}


@contextmanager
def reading(path: Path, encoding: str = "") -> Iterator[None]:
    """Report a file that cannot be opened, or decoded, as the user's mistake."""
    try:
        if encoding:
            _check_encoding(encoding)
        yield
    except FileNotFoundError:
        raise UsageError(f"there is no {path}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror or error})") from None
    except UnicodeError:
        raise not_text(path, encoding) from None


def not_text(path: Path, encoding: str) -> UsageError:
    return UsageError(
        f"{path} is not text in {encoding}; save it as UTF-8 (a table as CSV), or set `encoding`"
        " to its own, such as cp1252 or utf-16"
    )


def quoted(text: str) -> str:
    """Quote the user's text for a message, shortened and with control characters escaped."""
    return repr(text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}...")


def some_of(items: Iterable[str]) -> str:
    items = list(items)
    more = f" and {len(items) - SHOWN_ITEMS:,} more" if len(items) > SHOWN_ITEMS else ""
    return ", ".join(items[:SHOWN_ITEMS]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_NAMES


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except LookupError:
        raise UsageError(f"there is no `encoding` {quoted(encoding)}; try utf-8") from None
