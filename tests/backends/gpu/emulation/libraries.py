"""The real cuBLASLt and cuDNN front end, with NumPy doing only the arithmetic.

NumPy learns what to compute from the descriptors, pointers and flags that the libraries were given.
"""

import ctypes
import re
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path

import numpy as np

from mstrain.backends.gpu.libraries import loader
from mstrain.backends.gpu.libraries.cublaslt import Heuristic
from mstrain.core import primitives as p
from mstrain.core.dtypes import bfloat16, float16, float32, float64
from tests.backends.gpu.emulation.runtime import array_at

HANDLE = 0x7E00_0000_0000
H100 = Path(__file__).with_name("h100.json")
WORKSPACE = 1000
MOST_BATCHES = 65_535


def h100(cudnn):
    """What tells the front end of an H100, in place of a handle."""
    return {"device_property": cudnn.create_device_properties(H100.read_text()), "sm_version": 90}


@cache
def header_constants():
    names = "cublasLt.h", "cublas_api.h", "library_types.h"
    text = "".join((Path(loader.include_folder()) / name).read_text() for name in names)
    return {name: int(value) for name, value in re.findall(r"\b(CU\w+) *= *(\d+),", text)}


def _use_workspace(gpu, stream, address, size):
    if size:
        assert address % 256 == 0
        gpu.check(address, size)
        gpu.queue(stream, partial(ctypes.memset, address, 0xFF, size))


class CublasLtOnHost:
    """Descriptors are the library's. The three calls that need a device are C callbacks."""

    def __init__(self, gpu, library):
        self._gpu, self._library = gpu, library
        self.compute_types, self.relu = set(), np.maximum
        self.cublasLtCreate = ctypes.CFUNCTYPE(c_int, POINTER(c_void_p))(self._create)
        choose = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 7, c_int, POINTER(Heuristic), POINTER(c_int))
        self.cublasLtMatmulAlgoGetHeuristic = choose(self._choose)
        multiply = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 14, c_size_t, c_void_p)
        self.cublasLtMatmul = multiply(self._multiply)

    def __getattr__(self, name):
        return getattr(self._library, name)

    def _get(self, kind, descriptor, name, c_type):
        value, written = c_type(), c_size_t()
        arguments = byref(value), c_size_t(ctypes.sizeof(value)), byref(written)
        getter = getattr(self._library, f"cublasLt{kind}GetAttribute")
        assert getter(c_void_p(descriptor), header_constants()[name], *arguments) == 0
        return value.value

    def _create(self, handle):
        handle[0] = HANDLE
        return 0

    def _choose(self, handle, operation, a, b, c, d, preference, wanted, results, found):
        wish = partial(self._get, "MatmulPreference", preference)
        assert wish("CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES", c_uint64) >= WORKSPACE
        schemes = wish("CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK", c_uint32)
        assert schemes == header_constants()["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"]
        for place, name in enumerate("ABCD"):  # the "algorithm" remembers what it may assume
            promise = f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{name}_BYTES"
            results[0].algo[place] = wish(promise, c_uint32)
        results[0].workspaceSize, found[0] = WORKSPACE, 1
        return 0

    def _matrices(self, address, layout, alignment):
        def get(name, c_type):
            return self._get("MatrixLayout", layout, f"CUBLASLT_MATRIX_LAYOUT_{name}", c_type)

        names = {"32F": float32, "64F": float64, "16F": float16, "16BF": bfloat16}
        dtypes = {header_constants()[f"CUDA_R_{name}"]: dtype for name, dtype in names.items()}
        shape = get("BATCH_COUNT", c_int32), get("ROWS", c_uint64), get("COLS", c_uint64)
        strides = get("STRIDED_BATCH_OFFSET", c_int64), 1, get("LD", c_int64)
        assert get("ORDER", c_int32) == header_constants()["CUBLASLT_ORDER_COL"]
        assert strides[2] >= shape[1]
        assert shape[0] <= MOST_BATCHES
        matrices = array_at(address, shape, dtypes[get("TYPE", c_uint32)], strides)
        assert address % alignment == matrices.strides[0] % alignment == 0
        self._gpu.check(address, matrices.nbytes)
        return matrices

    def _multiply(self, handle, operation, alpha, *arguments):
        a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algo, *rest = arguments
        workspace, workspace_size, stream = rest
        assert (handle, workspace_size) == (HANDLE, WORKSPACE)

        def flag(name):
            return self._get("MatmulDesc", operation, f"CUBLASLT_MATMUL_DESC_{name}", c_int32)

        given = (a, b, c, d), (a_layout, b_layout, c_layout, d_layout)
        a, b, c, d = map(self._matrices, *given, (c_uint64 * 4).from_address(algo))
        transposed = header_constants()["CUBLAS_OP_T"]
        a, b = (
            x.mT if flag(f"TRANS{name}") == transposed else x for x, name in [(a, "A"), (b, "B")]
        )
        double = flag("SCALE_TYPE") == header_constants()["CUDA_R_64F"]
        assert double == (d.dtype == float64)
        assert double == (flag("COMPUTE_TYPE") == header_constants()["CUBLAS_COMPUTE_64F"])
        scalar = ctypes.c_double if double else ctypes.c_float
        alpha, beta = scalar.from_address(alpha).value, scalar.from_address(beta).value
        assert d.shape == (len(a), a.shape[1], b.shape[2])
        self.compute_types.add(flag("COMPUTE_TYPE"))
        epilogue, bias, relu = flag("EPILOGUE"), np.zeros(1), self.relu
        if epilogue & header_constants()["CUBLASLT_EPILOGUE_BIAS"]:
            at = self._get("MatmulDesc", operation, "CUBLASLT_MATMUL_DESC_BIAS_POINTER", c_void_p)
            bias = array_at(at, (d.shape[1], 1), d.dtype, (1, 1))
            self._gpu.check(at, bias.nbytes)

        @np.errstate(all="ignore")
        def multiply():
            total = alpha * (a.astype(float64) @ b.astype(float64)) + (beta * c if beta else 0)
            total += bias.astype(float64)
            has_relu = epilogue & header_constants()["CUBLASLT_EPILOGUE_RELU"]
            d[...] = relu(total, 0) if has_relu else total

        _use_workspace(self._gpu, stream, workspace, workspace_size)
        self._gpu.queue(stream, multiply)
        return 0


class CudnnOnHost:
    """Graphs are checked and planned by the real front end, for an H100."""

    def __init__(self, gpu, cudnn):
        self.gpu, self.cudnn, self.streams, self.shunned = gpu, cudnn, {}, []
        self.has_attention = True

    def __getattr__(self, name):
        return getattr(self.cudnn, name)

    def create_handle(self):
        return HANDLE

    def set_stream(self, handle, stream):
        self.streams[handle] = stream

    def pygraph(self, handle, **types):
        assert handle == HANDLE
        return _Graph(self, self.cudnn.pygraph(**types, **h100(self.cudnn)))


class _Graph:
    def __init__(self, library, graph):
        self._library, self._graph, self._layouts = library, graph, {}

    def __getattr__(self, name):
        is_operation = name.startswith(("conv_", "sdpa"))
        return partial(self._add, name) if is_operation else getattr(self._graph, name)

    def deselect_numeric_notes(self, notes):
        self._library.shunned.append({note.name for note in notes})
        self._graph.deselect_numeric_notes(notes)

    def _add(self, method, *inputs, **arguments):
        self._method, self._inputs, self._arguments = method, inputs, arguments
        for tensor in inputs:  # the front end transposes those of the keys and values in place
            self._layouts[tensor] = tensor.get_dim(), tensor.get_stride()
        self._result = getattr(self._graph, method)(*inputs, **arguments)
        if method.startswith("sdpa"):
            self.create_execution_plans = self._plan_attention
            self.check_support = self.build_plans = self.deselect_numeric_notes = lambda *_: None
            self.get_workspace_size = lambda: WORKSPACE
        return self._result

    def _plan_attention(self, modes):
        """Choosing an engine takes the driver. `test_libraries.py` sees how far that gets."""
        if not self._library.has_attention:
            raise RuntimeError("no attention on this GPU")

    def execute(self, addresses, workspace, handle):
        gpu, stream = self._library.gpu, self._library.streams[handle]
        by_id = {tensor.get_uid(): address for tensor, address in addresses.items()}

        def array(tensor):
            names = {"HALF": float16, "BFLOAT16": bfloat16, "FLOAT": float32, "DOUBLE": float64}
            address, dtype = by_id[tensor.get_uid()], names[tensor.get_data_type().name]
            shape, strides = self._layouts.get(tensor) or (tensor.get_dim(), tensor.get_stride())
            values = array_at(address, shape, dtype, strides)
            assert type(address) is int
            assert address % 16 == 0
            gpu.check(address, values.nbytes)
            return values

        work = self._attention(array) if self._method.startswith("sdpa") else self._conv(array)
        _use_workspace(gpu, stream, workspace, self.get_workspace_size())
        gpu.queue(stream, np.errstate(all="ignore")(work))

    def _conv(self, array):
        given, result = self._arguments, array(self._result)
        if self._method == "conv_fprop":
            image, weight = inputs = array(given["image"]), array(given["weight"])
            formula = p.conv.reference
        elif self._method == "conv_dgrad":
            image, (_, weight) = result, (inputs := (array(given["loss"]), array(given["filter"])))
            formula = partial(p.conv_input_grad.reference, shape=result.shape)
        else:
            (image, _), weight = (inputs := (array(given["image"]), array(given["loss"]))), result
            formula = partial(p.conv_weight_grad.reference, shape=result.shape)
        padding = tuple(zip(given["pre_padding"], given["post_padding"], strict=True))
        groups = image.shape[1] // weight.shape[1]
        geometry = p.Geometry(given["stride"], padding, given["dilation"], groups)

        def convolve():
            result[...] = formula(*(each.astype(float64) for each in inputs), geometry=geometry)

        return convolve

    def _attention(self, array):
        given, scale = self._arguments, self._arguments["attn_scale"]
        inputs, results = list(map(array, self._inputs)), list(map(array, self._result))
        bias = array(given["bias"]) if "bias" in given else np.zeros(1)

        def attend():
            q, k, v, *others = (each.astype(float64) for each in inputs)
            batch, groups, keys, _ = k.shape
            k, v = (np.repeat(each, q.shape[1] // groups, 1) for each in (k, v))
            scores = scale * q @ k.mT + bias.astype(float64)
            if given["use_causal_mask"]:
                scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
            if others:
                attended, grad, totals = others
                weights = np.exp(scores - totals)
                slopes = scale * weights * (grad @ v.mT - (grad * attended).sum(-1, keepdims=True))
                by_head = slopes.mT @ q, weights.mT @ grad
                shape = batch, groups, -1, keys, q.shape[3]
                found = slopes @ k, *(each.reshape(shape).sum(2) for each in by_head)
            else:
                totals = np.logaddexp.reduce(scores, -1, keepdims=True)
                found = np.exp(scores - totals) @ v, totals
            for result, values in zip(results, found, strict=True):
                result[...] = values

        return attend
