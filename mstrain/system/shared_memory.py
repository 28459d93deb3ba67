"""The folder in which Linux keeps the memory that processes share."""

import shutil
from contextlib import suppress
from pathlib import Path

FOLDER = Path("/dev/shm")


def free_bytes() -> int | None:
    """Return the room that is left there, or None on a system without that folder."""
    with suppress(OSError):
        return shutil.disk_usage(FOLDER).free
    return None


def unlink(pattern: str) -> None:
    for path in FOLDER.glob(pattern):
        path.unlink(missing_ok=True)


def unlink_mapped(pattern: str) -> None:
    """Unlink the matching files that this process has mapped. Their memory stays usable."""
    with suppress(OSError):
        for mapping in Path("/proc/self/maps").read_text().splitlines():
            if (path := Path(mapping.split()[-1])).match(str(FOLDER / pattern)):
                path.unlink(missing_ok=True)
