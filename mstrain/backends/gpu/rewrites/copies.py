"""Drop the copies that lowering puts around calls, where a library can use the original."""

from __future__ import annotations

from collections.abc import Container

from mstrain.backends.gpu.libraries.calls import library_call
from mstrain.backends.gpu.libraries.cublaslt import ALIGNMENT
from mstrain.compiler.kernel import Access, Buffer, Kernel
from mstrain.compiler.plan import Plan


def without_copies(plan: Plan) -> list[Kernel]:
    return _without_copied_slices(_without_copied_outputs(plan), set(plan.external))


def _without_copied_outputs(plan: Plan) -> list[Kernel]:
    """Where an output is only a copy of a library's result, the library writes the output."""
    outputs = {output.buffer for output in plan.outputs}
    results = {kernel.writes[0] for kernel in plan.kernels if kernel.call}
    renamed: dict[Buffer, Buffer] = {}
    kept = []
    for kernel in plan.kernels:
        match kernel.body:
            case [("load", _, (), Access(old, 0, (1,))), ("store", _, (0,), Access(new, 0, (1,)))]:
                if old in results and new in outputs and old.size == new.size == kernel.size:
                    results.remove(old)
                    renamed[old] = new
                    continue
        kept.append(kernel)
    return [kernel.with_buffers(renamed) for kernel in kept] if renamed else kept


def _without_copied_slices(kernels: list[Kernel], external: Container[Buffer]) -> list[Kernel]:
    """Libraries read an aligned slice where it lies, as they do a chunk of a product's rows."""
    last_writers = {buffer: kernel for kernel in kernels for buffer in kernel.writes}
    others = {x for kernel in kernels if library_call(kernel) is None for x in kernel.reads}
    slices: dict[Buffer, Access] = {}

    def moved(at: Access) -> Access:
        source = slices.get(at.buffer)
        return at if source is None else source._replace(strides=at.strides)

    kept, unfinished = [], set(last_writers)
    for kernel in kernels:
        unfinished -= {buffer for buffer in kernel.writes if last_writers[buffer] is kernel}
        match kernel.body:
            case [
                ("load", dtype, (), Access(old, start, (1,)) as source),
                ("store", _, (0,), Access(new, 0, (1,))),
            ] if new.size == kernel.size and start * dtype.itemsize % ALIGNMENT == 0:
                if not (old in unfinished or new in unfinished or new in others or new in external):
                    slices[new] = source
                    continue
        kept.append(kernel.with_accesses(moved) if slices.keys() & kernel.reads else kernel)
    return kept
