"""The emulation must notice the faults that it is there to find."""

import numpy as np
import pytest

from mstrain.backends.gpu import GpuExecutor, GpuTarget, open_device
from mstrain.backends.gpu.codegen import emit
from tests.backends.gpu.emulation.kernels import KernelFault
from tests.compiling import compiled, normal


def row_sums(emulate, monkeypatch, fault=("", "")):
    """The distance from the truth, with one piece of the source replaced."""
    entry = emit._function

    def faulty(kernel, threads):
        function = entry(kernel, threads)
        assert fault[0] in function.body
        return function._replace(body=function.body.replace(*fault, 1))

    emulate()
    monkeypatch.setattr(emit, "_function", faulty)
    x = normal(3, 2048)
    back_end = GpuExecutor(open_device(), GpuTarget(threads=1024))
    (found,) = compiled(lambda x: x.sum(1), x, executor=back_end)
    return np.abs(found.host() - x.sum(1)).max()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("for (int gap", "if (threadIdx.x == 5) return;\nfor (int gap"), "some of a warp"),
        (("__syncthreads()", "if (threadIdx.x < 64) return;\n__syncthreads()"), "some of a block"),
        (("*)&a0[", "*)&a0[1 + "), "misaligned"),
    ],
)
def test_broken_kernels_are_stopped(emulate, monkeypatch, fault, message):
    with pytest.raises(KernelFault, match=message):
        row_sums(emulate, monkeypatch, fault)


def test_a_missing_barrier_gives_wrong_numbers(emulate, monkeypatch):
    assert row_sums(emulate, monkeypatch, ("__syncthreads();", "")) > 1


def test_the_kernel_is_right_as_it_is(emulate, monkeypatch):
    assert row_sums(emulate, monkeypatch) < 1e-4
