"""Compiled kernels on disk, private to the user and safe to share between processes."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from platformdirs import user_cache_path

CACHE_VARIABLE = "MSTRAIN_CACHE_DIR"
DIGEST_BYTES = sha256().digest_size
SUFFIX = ".mstrain"
"""Of entries, finished or not. The folder may be one in which the user keeps other files."""
MOST_BYTES = 2**30
BYTES_BETWEEN_TRIMS = 2**25


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this key before, or else what it returns now.

    A damaged entry is built again. Where the folder cannot be written, or others could write to
    it and so choose the code that we run, nothing is kept. Beyond MOST_BYTES the oldest entries go.
    """
    folder = _private_folder(os.environ.get(CACHE_VARIABLE))
    if folder is None:
        return build()
    path = folder / (key + SUFFIX)
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:DIGEST_BYTES] == _digest(key, content := entry[DIGEST_BYTES:]):
            return content
    content = build()
    digest = _digest(key, content)
    with suppress(OSError):
        _write_whole(path, digest + content)
    # The digest serves as a dice throw, so processes need no shared count of what they wrote.
    if int.from_bytes(digest) % BYTES_BETWEEN_TRIMS < len(content):
        _trim(folder)
    return content


def is_cached(key: str) -> bool:
    folder = _private_folder(os.environ.get(CACHE_VARIABLE))
    return folder is not None and os.path.exists(folder / (key + SUFFIX))


@cache
def source_digest(*folders: Path) -> str:
    """Changes whenever the code that emits kernels does."""
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return sha256(b"".join(sources)).hexdigest()


def _digest(key: str, content: bytes) -> bytes:
    return sha256(key.encode() + content).digest()


def _write_whole(path: Path, entry: bytes) -> None:
    partial = path.with_stem(os.urandom(8).hex())
    try:
        partial.touch(0o600)
        partial.write_bytes(entry)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Other processes may be deleting too. One that misses an entry builds it again."""
    entries = []
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    room = MOST_BYTES
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                path.unlink()


def _private_folder(chosen: str | None) -> Path | None:
    try:
        folder = (Path(chosen).expanduser() if chosen else user_cache_path("mstrain")) / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # the second: a user who has no home
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None
