"""Fetching published files, once, into the user's cache."""

import hashlib
import logging
import os
import shutil
import tarfile
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from platformdirs import user_cache_path

from mstrain.backends.cache import CACHE_VARIABLE
from mstrain.errors import RunError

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


def cache_folder(name: str) -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return (Path(chosen).expanduser() if chosen else user_cache_path("mstrain")) / "data" / name


def download(file: Published, base_url: str, folder: Path) -> Path:
    """The file in the folder, fetched unless it is there whole. It is named once it is verified."""
    if file.is_at(path := folder / file.name):
        return path
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import urlopen

    url = base_url + file.name
    way_out = "try again, or set `data.path` to a folder that holds the files"
    log.info("Downloading %s (%.1f MB)", url, file.size / 1e6)
    with _scratch(folder) as scratch:
        partial = scratch / file.name
        try:
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response, partial.open("wb") as copy:
                while copy.tell() <= file.size and (piece := response.read(PIECE_BYTES)):
                    copy.write(piece)
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError):
                error.close()  # it holds the connection
            raise RunError(f"cannot download {url} ({error}); {way_out}") from None
        if not file.is_at(partial):
            raise RunError(f"{url} does not have the published checksum; {way_out}")
        return partial.replace(path)


def unpack(archive: Path, names: Collection[str], folder: Path) -> None:
    """Copy the files of these names out of a verified archive, whose paths are never used."""
    with _scratch(folder) as scratch, tarfile.open(archive) as members:
        for member in members:
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (content := members.extractfile(member)):
                with (scratch / name).open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                (scratch / name).replace(folder / name)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise RunError(
            f"cannot write to {folder} ({error}); set {CACHE_VARIABLE} to another folder"
        ) from None
