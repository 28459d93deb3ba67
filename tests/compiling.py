"""Run a function of tensors as compiled CPU kernels, beside the float64 reference."""

import numpy as np

from mstrain.backends.cpu.executor import CpuExecutor
from mstrain.core.dtypes import FLOATS, bfloat16, float16, float32, float64
from mstrain.core.executor import ReferenceExecutor
from mstrain.core.shapes import Spec
from mstrain.core.tracing import trace_graph

TOLERANCES = {float64: 1e-12, float32: 3e-6, float16: 2**-10, bfloat16: 2**-7}
"""Of each element's own size. For the halves that is one unit in its last place."""
MEDIANS = 4
"""A sum may cancel to nothing, so an element counts as at least this many times the median size.

Unlike the largest element, the median cannot be raised by a few large ones.
"""


def graph_of(function, arrays):
    return trace_graph(function, *(Spec(array.shape, array.dtype) for array in arrays))


def compiled(function, *arrays, executor=None):
    return (executor or CpuExecutor()).compile(graph_of(function, arrays))(arrays)


def kernels_of(function, *arrays):
    return CpuExecutor(threads=2).explain(graph_of(function, arrays)).kernels


def assert_close(found, expected, tolerance=None):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.dtype not in FLOATS:
        np.testing.assert_array_equal(found, expected)
        return
    tolerance = tolerance or TOLERANCES[found.dtype]
    found, expected = found.astype(float64), expected.astype(float64)
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    usual = min(MEDIANS * np.median(sizes), sizes.max()) if sizes.size else 0
    with np.errstate(invalid="ignore"):
        is_close = np.abs(found - expected) <= tolerance * np.maximum(np.abs(expected), usual)
    np.testing.assert_array_equal(
        np.where(is_close & np.isfinite(expected), expected, found), expected
    )


def assert_matches_reference(function, *arrays, executor=None, tolerance=None):
    expected = compiled(function, *arrays, executor=ReferenceExecutor())
    for pair in zip(compiled(function, *arrays, executor=executor), expected, strict=True):
        assert_close(*pair, tolerance)


def normal(*shape, dtype=float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)
