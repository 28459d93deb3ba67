"""Run functions of tensors on the GPU, beside the float64 reference."""

import numpy as np

from mstrain.backends.gpu import open_device
from mstrain.backends.gpu.libraries import nvrtc
from mstrain.core.executor import ReferenceExecutor
from tests.backends.gpu.emulation.kernels import joined
from tests.compiling import assert_close, compiled

FEW_THREADS = 1024


def assert_all_match(executor, cases, tolerance=None):
    """Each case is (name, function, arrays). All are queued before any is read."""
    cases = list(cases)
    results = [compiled(function, *arrays, executor=executor) for _, function, arrays in cases]
    for (name, function, arrays), found in zip(cases, results, strict=True):
        expected = compiled(function, *arrays, executor=ReferenceExecutor())
        assert_same(name, found, expected, tolerance)


def assert_nvrtc_takes_what_ran():
    sources = [source.text for source in open_device()._functions]
    assert nvrtc.compiled(joined(sources), "compute_80").count(b".entry") == len(sources) > 0


def assert_same(name, found, expected, tolerance=None):
    for array, wanted in zip(found, expected, strict=True):
        try:
            assert_close(np.asarray(array), wanted, tolerance)
        except AssertionError as error:
            error.add_note(f"in the case {name}")
            raise
