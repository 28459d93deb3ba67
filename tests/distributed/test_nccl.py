"""Our calls to NCCL, against a stand-in that moves host memory between ranks in threads."""

import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from mstrain.core.dtypes import bfloat16
from mstrain.distributed.nccl import NcclCommunicator
from mstrain.errors import RunError

DTYPES = {1: np.uint8, 7: np.float32}
RANKS, STREAM, SUM, UNIQUE_ID = 3, 1234, 0, b"from rank 0"


def memory(pointer, count, datatype):
    dtype = np.dtype(DTYPES[datatype])
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(pointer), dtype)


class Nccl:
    """Stands in for `cupy.cuda.nccl` and its communicators, with CuPy's signatures."""

    available, NCCL_UINT8, NCCL_FLOAT32, NCCL_SUM = True, 1, 7, SUM

    def __init__(self):
        self.own, self.slots = threading.local(), [None] * RANKS
        self.barrier = threading.Barrier(RANKS, timeout=10)

    def exchange(self, value):
        """Return every rank's value."""
        self.slots[self.own.rank] = value
        self.barrier.wait()
        values = list(self.slots)
        self.barrier.wait()
        return values

    def get_unique_id(self):
        return UNIQUE_ID

    def NcclCommunicator(self, ndev, commId, rank):
        assert (ndev, commId, rank) == (RANKS, UNIQUE_ID, self.own.rank)
        return self

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert (op, stream) == (SUM, STREAM)
        total = sum(self.exchange(memory(sendbuf, count, datatype).copy()))
        memory(recvbuf, count, datatype)[:] = total

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        assert (op, stream) == (SUM, STREAM)
        total = sum(self.exchange(memory(sendbuf, RANKS * recvcount, datatype).copy()))
        memory(recvbuf, recvcount, datatype)[:] = np.split(total, RANKS)[self.own.rank]

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        assert stream == STREAM
        blocks = self.exchange(memory(sendbuf, count, datatype).copy())
        memory(recvbuf, RANKS * count, datatype)[:] = np.concatenate(blocks)

    def groupStart(self):
        self.own.sent, self.own.received = {}, {}

    def send(self, sendbuf, count, datatype, peer, stream):
        assert stream == STREAM
        self.own.sent[peer] = memory(sendbuf, count, datatype).copy()

    def recv(self, recvbuf, count, datatype, peer, stream):
        assert stream == STREAM
        self.own.received[peer] = memory(recvbuf, count, datatype)

    def groupEnd(self):
        sent_by = self.exchange(self.own.sent)
        for peer, block in self.own.received.items():
            block[:] = sent_by[peer][self.own.rank]


def on_device(x):
    pointer = SimpleNamespace(ptr=x.ctypes.data)
    return SimpleNamespace(data=pointer, size=x.size, nbytes=x.nbytes, dtype=x.dtype)


SENT = np.arange(1, 1 + RANKS * RANKS * 2).reshape(RANKS, RANKS, 2)
"""By rank, block and element. No two values are equal."""


@pytest.mark.parametrize(
    ("method", "dtype", "expected"),
    [
        ("all_reduce", np.float32, [SENT.sum(0)] * RANKS),
        ("reduce_scatter", np.float32, SENT.sum(0)),
        ("all_gather", bfloat16, [SENT] * RANKS),
        ("all_to_all", bfloat16, SENT.swapaxes(0, 1)),
    ],
)
def test_each_rank_receives_its_blocks(monkeypatch, method, dtype, expected):
    nccl = Nccl()
    cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=STREAM))
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", nccl)

    def run(rank):
        nccl.own.rank = rank
        group = SimpleNamespace(size=RANKS, rank=rank, bcast=lambda x: nccl.exchange(x)[0])
        sent, received = SENT[rank].astype(dtype), np.zeros(expected[rank].shape, dtype)
        getattr(NcclCommunicator(group), method)(on_device(sent), on_device(received))
        return received

    with ThreadPoolExecutor(RANKS) as ranks:
        np.testing.assert_array_equal(np.array(list(ranks.map(run, range(RANKS))), int), expected)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (5, "invalid usage.* a GPU of its own"),
        (1, "unhandled cuda error.* NCCL_NVLS_ENABLE=0$"),
        (2, "unhandled system error.* shows the cause$"),
    ],
)
def test_a_failure_to_join_gets_the_advice_that_fits(monkeypatch, status, message):
    nccl = pytest.importorskip("cupy.cuda.nccl")

    def refuse(*_):
        raise nccl.NcclError(status)

    monkeypatch.setattr(nccl, "NcclCommunicator", refuse)
    group = SimpleNamespace(size=2, rank=1, bcast=lambda _: b"from rank 0")
    with pytest.raises(RunError, match=f"join 2 ranks: .*{message}"):
        NcclCommunicator(group)
