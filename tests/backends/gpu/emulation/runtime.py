"""Stands in for the part of CuPy that the back end uses, with the host's memory as the device's.

Queued work is done as late as it may be, and pools hand memory out again as soon as it is dropped.
So a missing wait, or memory that is let go too early, gives wrong numbers.
"""

import ctypes
import weakref
from collections import Counter, defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np

from mstrain.backends.gpu.runtime.device import span

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
UNIT = 512
MOST_PARAMETER_BYTES = 4096


def array_at(address, shape, dtype, strides):
    """Strides are in elements."""
    size = span(shape, strides) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[step * dtype.itemsize for step in strides])


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Event:
    def __init__(self, gpu, disable_timing=False):
        self._gpu, self._stream, self._count = gpu, None, 0

    @property
    def done(self):
        return self._stream._finished >= self._count

    def synchronize(self):
        self._gpu.counts["waits"] += 1
        self._stream._drain(self._count)


class Stream:
    def __init__(self, gpu, non_blocking, priority=0):
        # Backwards, other streams overtake all that they need not wait for.
        self._gpu, self._hasty = gpu, gpu.backwards and bool(gpu.streams)
        self._queue, self._finished, self._captured = deque(), 0, None
        self._is_joined = True
        self.ptr = 0x7F00_0000_0000 + len(gpu.streams)
        gpu.streams[self.ptr] = self

    def __enter__(self):
        self._gpu.current.append(self)

    def __exit__(self, *_):
        self._gpu.current.pop()

    def record(self, event):
        event._stream, event._count = self, self._finished + len(self._queue)
        event._captured = self._captured
        if self._captured is not None:
            self._captured.append(partial(self.record, event))
        return event

    def wait_event(self, event):
        if event._captured is None:
            assert self._captured is None
            self._add(partial(event._stream._drain, event._count))
        else:  # this stream becomes part of the capture
            self._captured, event._stream._is_joined = event._captured, True
            self._captured.append(partial(self.wait_event, event))

    def begin_capture(self):
        self._gpu.counts["captures"] += 1
        self._captured = []

    def end_capture(self):
        graph = Graph(self._gpu, self._captured)
        for stream in self._gpu.streams.values():
            assert stream is self or stream._captured is None or stream._is_joined
            stream._captured = None
        return graph

    def _add(self, work):
        if self._captured is not None:
            self._captured.append(partial(self._add, work))
            self._is_joined = False
            return
        self._queue.append(work)
        if self._hasty:
            self._drain(self._finished + len(self._queue))

    def _drain(self, count):
        while self._finished < count:
            self._finished += 1
            self._queue.popleft()()


class Graph:
    def __init__(self, gpu, work):
        self._gpu, self._work = gpu, work

    def launch(self, stream):
        self._gpu.counts["replays"] += 1
        for queue in self._work:
            queue()


class Allocation(np.ndarray):
    @property
    def ptr(self):
        return self.ctypes.data


class MemoryPool:
    def __init__(self, gpu, pinned=False):
        self._gpu, self._pinned, self._free = gpu, pinned, defaultdict(list)

    def malloc(self, size):
        assert all(stream._captured is None for stream in self._gpu.streams.values())
        size = -(-size // UNIT) * UNIT
        if size > self._gpu.capacity and not self._pinned:
            raise MemoryError
        if not self._free[size]:
            memory = np.full(size + UNIT, 0xFF, np.uint8)  # NaN in every float
            self._free[size].append(memory[-memory.ctypes.data % UNIT :][:size])
            self._gpu.blocks.append((self._free[size][-1], self._pinned))
        block = self._free[size].pop()
        allocation = block.view(Allocation)
        weakref.finalize(allocation, self._free[size].append, block).atexit = False
        return allocation


class Module:
    """A cubin here is the source itself."""

    def __init__(self, gpu):
        self._gpu = gpu

    def load(self, cubin):
        self._source = cubin.decode()

    def get_function(self, name):
        self._gpu.kernels.add(name, self._source)
        return partial(self._launch, name)

    def _launch(self, name, grid, block, args, stream):
        gpu, (table,) = self._gpu, args
        assert table.size == 1
        assert table.nbytes <= MOST_PARAMETER_BYTES
        gpu.counts["launches"] += 1
        stream._add(partial(gpu.kernels.run, name, table.tobytes(), *grid, *block, gpu.backwards))


class ndarray:
    """Its DLPack capsule is the array itself."""

    def __init__(self, gpu, shape, dtype, memptr, strides):
        self._gpu, self.shape, self.dtype, self.data = gpu, shape, dtype, memptr
        self.ndim = len(shape)
        self._values = array_at(memptr.ptr, shape, dtype, [n // dtype.itemsize for n in strides])

    def copy(self):
        memory = self._gpu.default_pool.malloc(max(self._values.nbytes, 1))
        dense = np.empty(self.shape, self.dtype).strides
        copy = ndarray(self._gpu, self.shape, self.dtype, memory, dense)
        self._gpu.cupy.copyto(copy, self)
        return copy

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None):
        producer = self._gpu.current[-1]
        self._gpu.streams[stream].wait_event(producer.record(Event(self._gpu)))
        return self

    def __dlpack_device__(self):
        return 2, 0


class EmulatedGpu:
    """`cupy` takes the module's place. `counts` says how often each kind of work was asked for."""

    def __init__(self, kernels, backwards):
        self.kernels, self.backwards = kernels, backwards
        self.streams, self.current, self.blocks, self.counts = {}, [], [], Counter()
        self.capacity, self.default_pool = 1 << 28, MemoryPool(self)
        runtime = SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            getDeviceCount=lambda: 1,
            driverGetVersion=lambda: 13000,
            deviceSynchronize=self._synchronize,
            memcpyAsync=self._copy,
            memcpyHostToDevice=HOST_TO_DEVICE,
            memcpyDeviceToHost=DEVICE_TO_HOST,
            memcpyDeviceToDevice=DEVICE_TO_DEVICE,
        )
        cuda = SimpleNamespace(
            runtime=runtime,
            Device=lambda: SimpleNamespace(id=0, compute_capability="90"),
            Stream=partial(Stream, self),
            Event=partial(Event, self),
            MemoryPool=partial(MemoryPool, self),
            PinnedMemoryPool=partial(MemoryPool, self, pinned=True),
            Module=partial(Module, self),
            UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(ptr=ptr, owner=owner),
            MemoryPointer=lambda mem, offset: SimpleNamespace(ptr=mem.ptr + offset, mem=mem),
            get_elapsed_time=lambda start, end: float(end._count - start._count),
        )
        self.cupy = SimpleNamespace(
            cuda=cuda,
            ndarray=partial(ndarray, self),
            copyto=self._copy_array,
            from_dlpack=lambda array: array.__dlpack__(stream=self.current[-1].ptr),
        )

    def queue(self, stream, work):
        self.streams[stream]._add(work)

    def check(self, address, size, pinned=False):
        """The bytes must lie within one allocation of the given kind."""
        assert any(
            0 <= address - block.ctypes.data <= block.size - size and kind == pinned
            for block, kind in reversed(self.blocks)
        )

    def _synchronize(self):
        self.counts["waits"] += 1
        for stream in self.streams.values():
            stream.record(Event(self)).synchronize()

    def _copy_array(self, destination, source):
        self.current[-1]._add(partial(np.copyto, destination._values, source._values))

    def _copy(self, destination, source, size, kind, stream):
        self.check(destination, size, pinned=kind == DEVICE_TO_HOST)
        self.check(source, size, pinned=kind == HOST_TO_DEVICE)
        self.counts[{HOST_TO_DEVICE: "uploads", DEVICE_TO_HOST: "downloads"}.get(kind)] += 1
        self.queue(stream, partial(ctypes.memmove, destination, source, size))
