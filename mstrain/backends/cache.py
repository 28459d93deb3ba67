"""Compiled kernels on disk, private to the user and safe to share between processes."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from mstrain.errors import UsageError
from mstrain.system.caches import private_cache_folder
from mstrain.system.files import PARTIAL_FILES, replacing

DIGEST_BYTES = sha256().digest_size
SUFFIX = ".mstrain"
"""Marks our entries, since the user may keep other files in the folder."""
MOST_BYTES = 2**30
BYTES_BETWEEN_TRIMS = 2**25


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the entry for this key, calling `build` if there is none.

    A damaged entry is built again. Where the folder cannot be written, or others could write to
    it and so choose the code that we run, nothing is kept. Beyond MOST_BYTES the oldest entries go.
    """
    folder = private_cache_folder("kernels")
    if folder is None:
        return build()
    path = folder / (key + SUFFIX)
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:DIGEST_BYTES] == _digest(key, content := entry[DIGEST_BYTES:]):
            return content
    content = build()
    digest = _digest(key, content)
    with suppress(OSError, UsageError), replacing(path, durable=False, mode=0o600) as file:
        file.write(digest + content)
    # The digest serves as a dice throw, so processes need no shared count of what they wrote.
    if int.from_bytes(digest) % BYTES_BETWEEN_TRIMS < len(content):
        _trim(folder)
    return content


def is_cached(key: str) -> bool:
    folder = private_cache_folder("kernels")
    return folder is not None and os.path.exists(folder / (key + SUFFIX))


@cache
def source_digest(*folders: Path) -> str:
    """Changes whenever the code that emits kernels does."""
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return sha256(b"".join(sources)).hexdigest()


def _digest(key: str, content: bytes) -> bytes:
    return sha256(key.encode() + content).digest()


def _trim(folder: Path) -> None:
    """Other processes may be deleting too. One that misses an entry builds it again."""
    entries = []
    for path in *folder.glob(f"*{SUFFIX}"), *folder.glob(PARTIAL_FILES):
        with suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    room = MOST_BYTES
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                path.unlink()
