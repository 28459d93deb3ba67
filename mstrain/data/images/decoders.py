"""The processes that decode images: one for each core, started when first needed.

Much of the work on a small image holds the GIL, so threads would neither use all cores nor leave
the training loop alone. The processes are not forked, and never import the user's script.
"""

import atexit
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from math import ceil

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.data.images import decoding
from mstrain.data.images.decoding import Crop, Frame, Job
from mstrain.data.io.files import some_of
from mstrain.data.prefetch import cores
from mstrain.errors import RunError, UsageError

MOST_IMAGES_A_JOB = 32


def decode(paths: list[str], frame: Frame, crops: list[Crop] | None = None) -> Array:
    """The images as (images, channels, height, width) bytes."""
    pixels = np.empty((len(paths), frame.channels, frame.height, frame.width), np.uint8)
    shares = _shares(len(paths))
    jobs = [Job(paths[share], frame, crops and crops[share]) for share in shares]
    _pool(os.getpid()).run(jobs, [pixels[share] for share in shares])
    return pixels


def sizes(paths: list[str]) -> list[tuple[int, int]]:
    """Each image's (height, width), from its header."""
    jobs = [Job(paths[share], None) for share in _shares(len(paths))]
    answers = _pool(os.getpid()).run(jobs, [np.empty(0, np.uint8)] * len(jobs))
    return [(height, width) for answer in answers for width, height in answer]


class _Decoder:
    def __init__(self) -> None:
        # In a session of its own it misses Ctrl-C, and ends when its input does.
        self._process = subprocess.Popen(
            [sys.executable, "-P", decoding.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def run(self, job: Job, pixels: Array) -> dict[str, list[list[int]]] | None:
        """The answer, with the planes in `pixels`. None if the process has died."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        with suppress(BrokenPipeError):
            requests.write(json.dumps(job).encode() + b"\n")
            requests.flush()
        if not (line := answers.readline()).endswith(b"\n"):
            return None
        answer: dict[str, list[list[int]]] = json.loads(line)
        whole = "fault" in answer or answers.readinto(pixels) == pixels.size  # type: ignore[attr-defined]
        return answer if whole else None

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


class _Pool:
    def __init__(self) -> None:
        self.size = cores()
        self._threads = ThreadPoolExecutor(self.size, "mstrain-images")
        self._idle: list[_Decoder] = []
        atexit.register(self._close, os.getpid())

    def run(self, jobs: Sequence[Job], pixels: Sequence[Array]) -> list[list[list[int]]]:
        return list(self._threads.map(self._run_one, jobs, pixels))

    def _run_one(self, job: Job, pixels: Array) -> list[list[int]]:
        try:
            decoder = self._idle.pop()
        except IndexError:
            decoder = _Decoder()
        if (answer := decoder.run(job, pixels)) is None:
            decoder.close()
            raise RunError(f"the image decoder stopped while it read {some_of(job.paths)}")
        self._idle.append(decoder)
        if "fault" in answer:
            raise UsageError(answer["fault"])
        return answer["sizes"]

    def _close(self, owner: int) -> None:
        while self._idle and os.getpid() == owner:
            self._idle.pop().close()


@cache
def _pool(process: int) -> _Pool:
    """A forked child must not share its parent's pipes, so each process has its own."""
    return _Pool()


def _shares(count: int) -> list[slice]:
    step = max(1, min(MOST_IMAGES_A_JOB, ceil(count / _pool(os.getpid()).size)))
    return [slice(start, start + step) for start in range(0, count, step)]
