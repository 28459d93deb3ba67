"""All that touches the hardware through CuPy: memory, copies, launches and capture.

Everything runs in order on one stream, or has rejoined it by the end of a step. So memory that
Python has dropped may be handed out again at once, though the device has yet to finish with it.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mstrain.backends.gpu.codegen.emit import Source
from mstrain.backends.gpu.libraries import loader, nvrtc
from mstrain.backends.gpu.libraries.cublaslt import ALIGNMENT, CublasLt
from mstrain.backends.gpu.schedule.thread_mapping import BLOCK
from mstrain.core.dtypes import Array, DType, uint8
from mstrain.core.shapes import Shape, round_up
from mstrain.errors import RunError, UsageError

INSUFFICIENT_DRIVER, NO_DEVICE = 35, 100
"""cudaErrorInsufficientDriver and cudaErrorNoDevice."""
SMALLEST_STAGED = 1 << 16
"""In bytes. A smaller upload is over before a second stream would have started it."""
MOST_TRANSFERS, MOST_PINNED_BYTES, FEWEST_TRANSFERS = 64, 1 << 28, 4
"""How far the host may run ahead of the device. Two steps' batches and losses always may."""
MOST_RETURNED, MOST_RETURNED_BYTES = 1024, 1 << 28
"""So much of what other libraries gave back may wait before we stop the device to reuse it."""


class Transfer(NamedTuple):
    done: Any
    size: int
    memory: tuple[Any, ...]
    """Memory that must not be reused until the transfer is done."""


class Loan:
    """Stands for our memory while another library has it."""


@cache
def open_device() -> Device:
    """CuPy's present device, which this process then keeps."""
    cupy = loader.cupy()
    runtime = cupy.cuda.runtime
    try:
        runtime.getDeviceCount()
        return Device(cupy)
    except runtime.CUDARuntimeError as error:
        reason = str(error)
        if error.status == NO_DEVICE:
            reason = "the NVIDIA driver sees no device; look at nvidia-smi and CUDA_VISIBLE_DEVICES"
        elif error.status == INSUFFICIENT_DRIVER:
            found = "is too old" if runtime.driverGetVersion() else "was not found"
            reason = f"the NVIDIA driver {found}; install version 580 or later"
        raise UsageError(f"cannot use a GPU: {reason}") from None


class Device:
    def __init__(self, cupy: Any) -> None:
        self._cupy, self._cuda, self._runtime = cupy, cupy.cuda, cupy.cuda.runtime
        chosen = cupy.cuda.Device()
        self.number: int = chosen.id
        self.architecture = int(chosen.compute_capability)
        if self.architecture not in loader.nvrtc().getSupportedArchs():
            raise UsageError(f"cannot use this GPU: NVRTC does not know sm_{self.architecture}")
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.busy = threading.RLock()
        self._uploads = cupy.cuda.Stream(non_blocking=True)
        # A collective's few blocks must not queue behind the thousands of a product.
        self._aside = cupy.cuda.Stream(non_blocking=True, priority=-1)
        # Pools of our own, since CuPy's would hand our memory to work on other streams.
        self._memory, self._staging = cupy.cuda.MemoryPool(), cupy.cuda.MemoryPool()
        self._pinned = cupy.cuda.PinnedMemoryPool()
        self._transfers: deque[Transfer] = deque()
        self._pinned_bytes = 0
        self._returned: list[tuple[Any, int]] = []
        self._functions: dict[Source, Any] = {}

    @cached_property
    def cublaslt(self) -> CublasLt:
        return CublasLt(loader.cublaslt(), self.stream.ptr)

    @cached_property
    def cudnn_handle(self) -> int:
        handle: int = loader.cudnn().create_handle()
        loader.cudnn().set_stream(handle=handle, stream=self.stream.ptr)
        return handle

    # Memory

    def allocate(self, size: int) -> Any:
        """Memory that lasts as long as the result, whose `ptr` is its address."""
        return self._take(self._memory, size)

    def _take(self, pool: Any, size: int) -> Any:
        try:
            return pool.malloc(max(size, 1))
        except MemoryError:
            if self._returned:
                self._reclaim()
                return self._take(pool, size)
            raise RunError(
                f"the GPU is out of memory: {size / 2**20:,.0f} MiB more were needed. Lower the"
                " batch size, or compute in half precision"
            ) from None

    def copy(self, destination: int, source: int, size: int) -> None:
        kind = self._runtime.memcpyDeviceToDevice
        self._runtime.memcpyAsync(destination, source, size, kind, self.stream.ptr)

    def upload(self, arrays: Iterable[tuple[int, Array]]) -> None:
        """Put each array, row-major, at its address. A large one moves while earlier work runs."""
        pieces = [(address, array) for address, array in arrays if array.size]
        if not pieces:
            return
        size = sum(round_up(array.nbytes, ALIGNMENT) for _, array in pieces)
        pinned = self._pinned.malloc(size)
        send, kind = self._runtime.memcpyAsync, self._runtime.memcpyHostToDevice
        held, start = [pinned], 0
        for address, array in pieces:
            np.ndarray(array.shape, array.dtype, _bytes_of(pinned, size), start)[...] = array
            if array.nbytes < SMALLEST_STAGED:
                send(address, pinned.ptr + start, array.nbytes, kind, self.stream.ptr)
            else:
                held.append(staged := self._take(self._staging, array.nbytes))
                send(staged.ptr, pinned.ptr + start, array.nbytes, kind, self._uploads.ptr)
                self.stream.wait_event(self._uploads.record(self._event()))
                self.copy(address, staged.ptr, array.nbytes)
            start += round_up(array.nbytes, ALIGNMENT)
        self._hold(size, *held)

    def download(self, address: int, size: int) -> Callable[[], Array]:
        """Start a copy to the host. The result gives its bytes, and waits for no later work."""
        pinned = self._pinned.malloc(max(size, 1))
        kind = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(pinned.ptr, address, size, kind, self.stream.ptr)
        return partial(self._arrived, self._hold(size, pinned), pinned, size)

    def _arrived(self, done: Any, pinned: Any, size: int) -> Array:
        self._wait(done)
        return _bytes_of(pinned, size).copy()

    def _hold(self, size: int, *memory: Any) -> Any:
        """Keep memory until the work so far is done, which the returned event tells."""
        done, transfers = self.stream.record(self._event()), self._transfers
        with self.busy:
            transfers.append(Transfer(done, size, memory))
            self._pinned_bytes += size
            while len(transfers) > FEWEST_TRANSFERS:
                full = len(transfers) > MOST_TRANSFERS or self._pinned_bytes > MOST_PINNED_BYTES
                if full:
                    self._wait(transfers[0].done)
                elif not transfers[0].done.done:
                    break
                self._pinned_bytes -= transfers.popleft().size
        return done

    def _event(self) -> Any:
        return self._cuda.Event(disable_timing=True)

    def _wait(self, event: Any) -> None:
        try:
            event.synchronize()
        except self._runtime.CUDARuntimeError as error:
            raise RunError(f"the GPU failed: {error}") from None

    # Other libraries' arrays

    def view(self, address: int, shape: Shape, dtype: DType, strides: Shape, owner: Any) -> Any:
        """A CuPy array over our memory, with strides in elements."""
        size = span(shape, strides) * dtype.itemsize
        memory = self._cuda.UnownedMemory(address, size, owner, self.number)
        steps = tuple(stride * dtype.itemsize for stride in strides)
        return self._cupy.ndarray(shape, dtype, self._cuda.MemoryPointer(memory, 0), steps)

    def loan(self, memory: Any, size: int) -> Loan:
        """A borrower may drop this while its reads are still queued, on any stream.

        So the memory is not used again until the whole device has been waited for.
        """
        sizes = [each for _, each in self._returned]
        if len(sizes) > MOST_RETURNED or sum(sizes) > MOST_RETURNED_BYTES:
            self._reclaim()
        weakref.finalize(loan := Loan(), self._returned.append, (memory, size))
        return loan

    def _reclaim(self) -> None:
        count = len(self._returned)
        self._runtime.deviceSynchronize()
        del self._returned[:count]

    def take_over(self, source: Any) -> Any:
        """A row-major CuPy copy of any DLPack array. Its owner may change the original at once."""
        with self.stream:
            borrowed = self._cupy.from_dlpack(source)
            copy = borrowed.copy()
        self._wait(self.stream.record(self._event()))
        return copy

    # Code

    def functions(self, sources: Sequence[Source]) -> list[Any]:
        """Load the functions, compiling new ones in parallel."""
        if new := [source for source in dict.fromkeys(sources) if source not in self._functions]:
            with ThreadPoolExecutor() as pool:
                cubins = list(pool.map(lambda each: nvrtc.cubin(each.text, self.architecture), new))
            for source, cubin in zip(new, cubins, strict=True):
                module = self._cuda.Module()
                module.load(cubin)
                self._functions[source] = module.get_function(source.name)
        return [self._functions[source] for source in sources]

    def launch(self, function: Any, blocks: int, addresses: Sequence[int]) -> None:
        # CuPy passes an array of one element by value, whatever that element holds.
        table = np.array(addresses, np.uint64).view(f"V{8 * len(addresses)}")
        function((blocks,), (BLOCK,), (table,), stream=self.stream)

    def fork(self) -> Any:
        """Return the second stream, on which work follows all that was queued so far."""
        self._aside.wait_event(self.stream.record(self._event()))
        return self._aside

    def join(self) -> None:
        """Make later work wait for the second stream."""
        self.stream.wait_event(self._aside.record(self._event()))

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record the work without doing it. Each call of the result does it, as one CUDA graph."""
        self.stream.begin_capture()
        try:
            work()
        except BaseException:
            with suppress(self._runtime.CUDARuntimeError):
                self.stream.end_capture()
            raise
        return partial(self.stream.end_capture().launch, self.stream)

    def milliseconds(self, steps: Iterable[Callable[[], None]]) -> list[float]:
        """Do the steps, and time each on the device."""
        marks = [self.stream.record(self._cuda.Event())]
        for step in steps:
            step()
            marks.append(self.stream.record(self._cuda.Event()))
        self._wait(marks[-1])
        return list(map(self._cuda.get_elapsed_time, marks, marks[1:]))


def span(shape: Shape, strides: Shape) -> int:
    """How many elements lie from an array's first to its last."""
    moves = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in moves)


def _bytes_of(pinned: Any, size: int) -> Array:
    return np.frombuffer(pinned, uint8, size)
