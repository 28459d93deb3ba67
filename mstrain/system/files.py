"""Writing a file so that it is either whole or as it was before."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from mstrain.errors import UsageError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once the block has ended well."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file; give the name of a file to write")
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("xb")
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another folder") from None
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
