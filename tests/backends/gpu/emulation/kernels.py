"""Compiles the back end's CUDA sources, unchanged, with g++, and runs them on the host."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

from mstrain.backends.gpu.libraries import loader

HERE = Path(__file__).parent
UNDEFINED = "alignment,bounds,shift,signed-integer-overflow,float-cast-overflow"
FLAGS = ["-std=c++17", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-pipe"]
CHECKS = [f"-fsanitize={UNDEFINED},integer-divide-by-zero", "-fsanitize-undefined-trap-on-error"]
FAULTS = {
    1: "only some of a warp came to a shuffle or a vote",
    2: "only some of a block came to a barrier",
    3: "undefined behaviour, such as a misaligned vector",
    4: "an access outside memory",
}


class KernelFault(AssertionError):
    pass


def joined(sources):
    """One translation unit, in which source n stands in namespace `sn`."""
    headers = {line for text in sources for line in re.findall(r"#include .*\n", text)}
    spaces = (f"namespace s{n} {{\n{text}}}\n" for n, text in enumerate(sources))
    return "".join([*sorted(headers), *spaces])


class HostKernels:
    """Sources wait until one of them must run, and are then compiled together."""

    def __init__(self, folder):
        self._folder = folder
        self._waiting, self._entries = {}, {}
        self._flags = [*FLAGS, *CHECKS, f"-I{loader.include_folder()}"]
        self._header = shutil.copy(HERE / "host.h", folder)
        _compile(*self._flags, "-x", "c++-header", self._header)
        # Fortified, longjmp refuses to change stacks.
        grid = ["-O1", "-U_FORTIFY_SOURCE", "-shared", HERE / "grid.cpp"]
        _compile(*FLAGS, *grid, "-o", folder / "grid.so")
        self._grid = ctypes.CDLL(folder / "grid.so", ctypes.RTLD_GLOBAL)

    def add(self, name, source):
        if name not in self._entries:
            self._waiting[name] = source

    def run(self, name, parameters, blocks, threads, backwards):
        if name not in self._entries:
            self._build()
        if fault := self._grid.run_grid(
            self._entries[name], parameters, blocks, threads, backwards
        ):
            raise KernelFault(f"{name}: {FAULTS[fault]}")

    def _build(self):
        waiting, self._waiting = self._waiting, {}
        source = self._folder / f"{len(self._entries)}.cpp"
        entries = (
            f'extern "C" void run_{name}(s{n}::Addresses* table) {{ s{n}::{name}(*table); }}\n'
            for n, name in enumerate(waiting)
        )
        source.write_text(joined(waiting.values()) + "".join(entries))
        library = source.with_suffix(".so")
        _compile(
            *self._flags, "-include", self._header, "-shared", "-nostdlib", source, "-o", library
        )
        loaded = ctypes.CDLL(library)
        self._entries |= {name: loaded[f"run_{name}"] for name in waiting}


def _compile(*arguments):
    done = subprocess.run(["g++", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
