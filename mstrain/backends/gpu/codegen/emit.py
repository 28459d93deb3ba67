"""The CUDA source of a launch: one or more independent kernels, each on blocks of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from textwrap import indent
from typing import NamedTuple

from mstrain.backends.gpu.codegen import scalar_ops
from mstrain.backends.gpu.codegen.builder import Builder, linear
from mstrain.backends.gpu.codegen.instructions import PACK
from mstrain.backends.gpu.codegen.loop_nest import LoopNest
from mstrain.backends.gpu.schedule.thread_mapping import BLOCK, ThreadMapping
from mstrain.compiler.kernel import Buffer, Kernel


class Source(NamedTuple):
    name: str
    text: str


class Launch(NamedTuple):
    source: Source
    blocks: int
    arguments: list[Buffer]
    """The function takes their addresses, as one array that is passed by value."""


class Function(NamedTuple):
    """One kernel's code."""

    pointers: tuple[str, ...]
    body: str
    blocks: int
    shared_bytes: int


def launch_of(kernels: Sequence[Kernel], wanted_threads: int) -> Launch:
    users: defaultdict[Function, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        users[_function(kernel.signature(), wanted_threads)].append(kernel)
    arguments = [buffer for same in users.values() for each in same for buffer in each.arguments]
    dtypes = {instruction.dtype for kernel in kernels for instruction in kernel.body}

    builder = Builder()
    for dtype, header in scalar_ops.HEADERS.items():
        if dtype in dtypes:
            builder.line(f"#include <{header}>")
    if any("Pack<" in function.body for function in users):
        builder.line(PACK)
    builder.do(f"struct Addresses {{ void* of[{len(arguments)}]; }}")
    for number, function in enumerate(users):
        pointers = "".join(f"{c_type} a{n}, " for n, c_type in enumerate(function.pointers))
        head = f"void kernel{number}({pointers}unsigned block, char* shared)"
        builder.line(f"\nstatic __device__ __forceinline__ {head} {{")
        builder.line(indent(function.body, "  ") + "}")
    entry = _entry({function: len(same) for function, same in users.items()})
    name = f"launch_{sha256(f'{builder}{entry}'.encode()).hexdigest()[:24]}"
    head = f'extern "C" __global__ void __launch_bounds__({BLOCK})'
    builder.line(f"\n{head} {name}(const __grid_constant__ Addresses addresses) {{")
    builder.line(indent(entry, "  ") + "}")
    blocks = sum(function.blocks * len(same) for function, same in users.items())
    return Launch(Source(name, str(builder)), blocks, arguments)


def _function(kernel: Kernel, wanted_threads: int) -> Function:
    """`kernel` is a signature: its buffers are numbers of arguments."""
    threads = ThreadMapping.of(kernel, wanted_threads)
    nest = LoopNest(kernel, threads)
    dtypes = kernel.argument_dtypes
    pointers = []
    for argument in kernel.arguments:
        read, written = argument in kernel.reads, argument in kernel.writes
        # Without __restrict__, a load that another thread overwrites cannot cross a barrier.
        promise = "" if read and written else " __restrict__"
        pointers.append(f"{'const ' * (not written)}{scalar_ops.TYPES[dtypes[argument]]}*{promise}")
    return Function(tuple(pointers), str(nest.builder), threads.blocks, nest.shared_bytes)


def _entry(uses: dict[Function, int]) -> str:
    """Send each block to its kernel. Kernels of equal code differ only in their addresses."""
    builder = Builder()
    if shared_bytes := max(function.shared_bytes for function in uses):
        builder.do(f"__shared__ __align__(16) char shared[{shared_bytes}]")
    builder.do("unsigned block = blockIdx.x")
    first = 0
    for number, (function, count) in enumerate(uses.items()):
        last, width = number == len(uses) - 1, len(function.pointers)
        with builder.when("" if last else f"block < {function.blocks * count}"):
            start = linear(first, (f"block / {function.blocks}", width if count > 1 else 0))
            builder.let("unsigned", "first", start)
            pointers = "".join(
                f"({c_type.removesuffix(' __restrict__')})addresses.of[first + {n}], "
                for n, c_type in enumerate(function.pointers)
            )
            block = f"block % {function.blocks}" if count > 1 else "block"
            builder.do(
                f"return kernel{number}({pointers}{block}, {'shared' if shared_bytes else 0})"
            )
        if not last:
            builder.do(f"block -= {function.blocks * count}")
        first += width * count
    return str(builder)
