"""The calls made of NCCL, against a stand-in with CuPy's signatures that works on host memory."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from mstrain.core.dtypes import bfloat16
from mstrain.distributed.nccl import NcclCommunicator
from mstrain.errors import RunError

DTYPES = {1: np.uint8, 7: np.float32}
STREAM, SUM = 1234, 0


def memory(pointer, count, datatype):
    dtype = np.dtype(DTYPES[datatype])
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(pointer), dtype)


class SecondOfTwins:
    """Rank 1 of two ranks that send the same."""

    def __init__(self, ndev, commId, rank):
        assert (ndev, commId, rank) == (2, b"from rank 0", 1)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert (op, stream) == (SUM, STREAM)
        memory(recvbuf, count, datatype)[:] = 2 * memory(sendbuf, count, datatype)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        assert (op, stream) == (SUM, STREAM)
        sent = memory(sendbuf, 2 * recvcount, datatype)
        memory(recvbuf, recvcount, datatype)[:] = 2 * sent[recvcount:]

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        assert stream == STREAM
        memory(recvbuf, 2 * count, datatype)[:] = np.tile(memory(sendbuf, count, datatype), 2)

    def send(self, sendbuf, count, datatype, peer, stream):
        pending["sent"][peer] = memory(sendbuf, count, datatype)

    def recv(self, recvbuf, count, datatype, peer, stream):
        pending["received"][peer] = memory(recvbuf, count, datatype)


pending = {}


def group_end():
    for block in pending.pop("received").values():
        block[:] = pending["sent"][1]


@pytest.mark.parametrize(
    ("method", "dtype", "expected"),
    [
        ("all_reduce", np.float32, [2, 4, 6, 8]),
        ("reduce_scatter", np.float32, [6, 8]),
        ("all_gather", bfloat16, [1, 2, 3, 4, 1, 2, 3, 4]),
        ("all_to_all", bfloat16, [3, 4, 3, 4]),
    ],
)
def test_pointers_counts_and_types(monkeypatch, method, dtype, expected):
    nccl = SimpleNamespace(available=True, NcclCommunicator=SecondOfTwins, groupEnd=group_end)
    vars(nccl).update(NCCL_UINT8=1, NCCL_FLOAT32=7, NCCL_SUM=SUM)
    nccl.groupStart = lambda: pending.update(sent={}, received={})
    cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=STREAM))
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", nccl)
    group = SimpleNamespace(size=2, rank=1, bcast=lambda _: b"from rank 0")
    sent, received = np.array([1, 2, 3, 4], dtype), np.zeros(len(expected), dtype)
    on_device = (
        SimpleNamespace(
            data=SimpleNamespace(ptr=x.ctypes.data), size=x.size, nbytes=x.nbytes, dtype=x.dtype
        )
        for x in (sent, received)
    )
    getattr(NcclCommunicator(group), method)(*on_device)
    assert received.tolist() == expected


def test_ranks_that_share_a_gpu_are_told_so(monkeypatch):
    nccl = pytest.importorskip("cupy.cuda.nccl")

    def refuse(*_):
        raise nccl.NcclError(5)  # ncclInvalidUsage

    monkeypatch.setattr(nccl, "NcclCommunicator", refuse)
    group = SimpleNamespace(size=2, rank=1, bcast=lambda _: b"from rank 0")
    with pytest.raises(RunError, match=r"join 2 ranks: .*invalid usage.* a GPU of its own"):
        NcclCommunicator(group)
