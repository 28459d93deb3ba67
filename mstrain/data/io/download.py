"""Fetching published files, once, into the user's cache."""

import hashlib
import logging
import shutil
import tarfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from mstrain.errors import RunError, UsageError
from mstrain.system.caches import CACHE_VARIABLE
from mstrain.system.files import replacing

TIMEOUT_SECONDS = 30
PIECE_BYTES = 1 << 20

log = logging.getLogger(__name__)


class Published(NamedTuple):
    name: str
    size: int
    sha256: str

    def is_at(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256


def download(file: Published, base_url: str, folder: Path) -> Path:
    """Return the file's path in the folder, downloading and verifying it if necessary."""
    if file.is_at(path := folder / file.name):
        return path
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import urlopen

    url = base_url + file.name
    way_out = "try again, or set `data.path` to a folder that holds the files"
    log.info("Downloading %s (%.1f MB)", url, file.size / 1e6)
    with _writing(path) as copy:
        digest = hashlib.sha256()
        try:
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                while copy.tell() <= file.size and (piece := response.read(PIECE_BYTES)):
                    copy.write(piece)
                    digest.update(piece)
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError):
                error.close()  # it holds the connection
            raise RunError(f"cannot download {url} ({error}); {way_out}") from None
        if digest.hexdigest() != file.sha256:
            raise RunError(f"{url} does not have the published checksum; {way_out}")
    return path


def unpack(archive: Path, names: Collection[str], folder: Path) -> None:
    """Copy the files of these names out of a verified archive, whose paths are never used."""
    with tarfile.open(archive) as members:
        for member in members:
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (content := members.extractfile(member)):
                with _writing(folder / name) as copy:
                    shutil.copyfileobj(content, copy)


@contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    try:
        with replacing(path) as file:
            yield file
    except (OSError, UsageError) as error:
        reason = error.__context__ if isinstance(error, UsageError) and error.__context__ else error
        raise RunError(
            f"cannot write to {path.parent} ({reason}); set {CACHE_VARIABLE} to another folder"
        ) from None
