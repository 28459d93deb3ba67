"""Atomic writes and file locks."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from mstrain.errors import UsageError

PARTIAL_FILES = ".????????.partial"
"""A glob for the temporary files that `replacing` leaves behind if its process is killed."""
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@contextmanager
def replacing(path: Path, *, durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed to `path` if the block ends without an error.

    A `durable` file reaches the disk before it is renamed, so a power cut cannot truncate it.
    """
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file; give the name of a file to write")
    target = path.resolve()  # a link stays a link
    temporary = target.with_name(f".{os.urandom(4).hex()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = open(temporary, "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another folder") from None
    try:
        with file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Write the folder's entries to the disk, so that a power cut cannot undo a rename."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(file: BinaryIO) -> bool:
    """Lock the file until it is closed. Return False if it is locked already.

    Some clusters have file systems without locks. There, every attempt succeeds.
    """
    from filelock import lock_descriptor

    try:
        return lock_descriptor(file.fileno(), blocking=False)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return True
