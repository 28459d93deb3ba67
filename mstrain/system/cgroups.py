"""The CPU and memory quotas of Linux control groups, version 1 and 2.

A container sets its quota on the root group that it sees. Slurm and systemd set theirs on a group
between that root and the process, so every group on the path counts.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def core_limits() -> Iterator[int]:
    """Yield each CPU quota that applies, rounded up to whole cores."""
    for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        for quota, period in _limits("cpu", files):
            yield ceil(quota / period)


def memory_limits() -> Iterator[int]:
    """Yield each memory limit that applies, in bytes."""
    for name in "memory.max", "memory.limit_in_bytes":
        for (limit,) in _limits("memory", [name]):
            yield limit


def _limits(controller: str, files: list[str]) -> Iterator[list[int]]:
    for group in _groups(PROCESS, controller):
        try:
            numbers = [int(word) for name in files for word in (group / name).read_text().split()]
        except (OSError, ValueError):  # version 2 spells no limit as `max`
            continue
        if numbers and min(numbers) > 0:  # version 1 spells it as -1
            yield numbers


@cache
def _groups(process: Path, controller: str) -> list[Path]:
    """Return the folders of the process's group and of all its visible ancestors."""
    paths, folders = {}, []
    with suppress(OSError):
        for line in _lines(process / "cgroup"):
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
        for line in _lines(process / "mountinfo"):
            _, _, _, root, mount_point, *_, file_system, _, options = line.split(" ")
            has_controller = file_system == "cgroup2" or controller in options.split(",")
            if file_system in paths and has_controller:
                own = paths[file_system]
                # A container may mount only a subtree, or one that does not hold the process.
                is_visible = own.is_relative_to(root) and ".." not in own.parts
                below = own.relative_to(root) if is_visible else PurePosixPath()
                folders += [Path(mount_point, group) for group in (below, *below.parents)]
    return folders


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
