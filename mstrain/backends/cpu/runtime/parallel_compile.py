"""Compile many kernels on all cores. Python and llvmlite each take a lock, so with processes."""

from __future__ import annotations

import marshal
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from mstrain.backends.cache import is_cached
from mstrain.backends.cpu.codegen.emit import emit_kernel
from mstrain.backends.cpu.machine import Machine
from mstrain.backends.cpu.runtime import jit
from mstrain.compiler.kernel import Access, Depth, Instruction, Kernel
from mstrain.core.shapes import Shape

KERNELS_PER_PROCESS = 30
"""Starting one takes about as long as compiling ten."""
MOST_PROCESSES = 8


def compile_all(kernels: Mapping[str, Kernel], machine: Machine, threads: int) -> dict[str, bytes]:
    """The machine code of each signature, by its name."""
    code: dict[str, bytes] = {}
    missing = deque(name for name in kernels if not is_cached(name))
    helpers = min(threads, MOST_PROCESSES, 1 + len(missing) // KERNELS_PER_PROCESS) - 1
    with ThreadPoolExecutor(max(helpers, 1)) as pool:
        for _ in range(helpers):
            pool.submit(_delegate, missing, kernels, machine, code)
        try:
            while missing:
                with suppress(IndexError):
                    name = missing.popleft()
                    code[name] = _compile(name, kernels[name], machine)
        finally:
            missing.clear()
    return {name: code.get(name) or _compile(name, each, machine) for name, each in kernels.items()}


def _delegate(
    missing: deque[str], kernels: Mapping[str, Kernel], machine: Machine, code: dict[str, bytes]
) -> None:
    """Have one helper process add to `code` until nothing is missing."""
    command = [sys.executable, "-P", "-m", __name__, jit.versions()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # Whatever a helper fails at is done again by the caller, where an error can be seen.
    with suppress(Exception), subprocess.Popen(command, **pipes) as helper:  # type: ignore[call-overload]
        while name := missing.pop():
            helper.stdin.write(marshal.dumps((name, _plain(kernels[name]), astuple(machine))))
            helper.stdin.flush()
            code[name] = marshal.load(helper.stdout)


def _compile(name: str, kernel: Kernel, machine: Machine) -> bytes:
    return jit.machine_code(name, machine, partial(emit_kernel, kernel, machine))


def _plain(kernel: Kernel) -> tuple[Any, ...]:
    """A signature as values that `marshal` takes."""

    def plain(op: str, attribute: Any) -> Any:
        if op == "product":
            return list(map(tuple, attribute))
        return tuple(attribute) if isinstance(attribute, Access) else attribute

    body = [(op, dtype.name, args, plain(op, at)) for op, dtype, args, at in kernel.body]
    return kernel.extents, kernel.reduced, kernel.blocks, bool(kernel.chain), body


def _kernel(extents: Shape, reduced: Any, blocks: Shape, chain: bool, body: Any) -> Kernel:
    def typed(attribute: Any) -> Any:
        if isinstance(attribute, list):
            return tuple(starmap(Depth, attribute))
        return Access(*attribute) if isinstance(attribute, tuple) else attribute

    steps = (Instruction(op, np.dtype(name), args, typed(at)) for op, name, args, at in body)
    return Kernel(extents, reduced, tuple(steps), blocks=blocks, chain=chain)


def _serve() -> None:
    with suppress(EOFError):
        while True:
            name, kernel, machine = marshal.load(sys.stdin.buffer)
            marshal.dump(_compile(name, _kernel(*kernel), Machine(*machine)), sys.stdout.buffer)
            sys.stdout.flush()


# A helper may have found another copy of mstrain, whose code must not go by our names.
if __name__ == "__main__" and sys.argv[1] == jit.versions():
    _serve()
