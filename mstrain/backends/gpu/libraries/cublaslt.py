"""Matrix products on cuBLASLt. CuPy's own cannot be captured, so the library is called directly."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from math import gcd, prod
from typing import Any, NamedTuple

from mstrain.compiler.kernel import Kernel
from mstrain.core.dtypes import FLOATS, DType, bfloat16, float16, float32, float64, widened
from mstrain.core.graph import Node
from mstrain.core.primitives import Equation
from mstrain.core.shapes import Order
from mstrain.errors import RunError

DEEPEST_INLINED = 4
"""A product of so few terms is bound by memory, and gains more from fusing with its neighbours."""
MOST_WORKSPACE = 32 << 20
ALIGNMENT = 256
"""The alignment of every operand and of the workspace, in bytes."""
MOST_BATCHES = 65_535 // ALIGNMENT * ALIGNMENT
"""A grid has only so many layers. With this many, the next call's matrices start aligned too."""

# These and SIGNATURES are spelled as in cublasLt.h, against which a test holds them.
CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 77
CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB = 3, 4
CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_MATMUL_DESC_BIAS_POINTER = 7, 8
CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_RELU_BIAS = 4, 6
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 1, 3
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 5, 6
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 7, 8
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2

DATA_TYPES = {float32: CUDA_R_32F, float64: CUDA_R_64F, float16: CUDA_R_16F, bfloat16: CUDA_R_16BF}


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


_SETTER = (c_void_p, c_int, c_void_p, c_size_t)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (POINTER(c_void_p),),
    "cublasLtMatmulDescCreate": (POINTER(c_void_p), c_int, c_int),
    "cublasLtMatmulDescSetAttribute": _SETTER,
    "cublasLtMatrixLayoutCreate": (POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": _SETTER,
    "cublasLtMatmulPreferenceCreate": (POINTER(c_void_p),),
    "cublasLtMatmulPreferenceSetAttribute": _SETTER,
    "cublasLtMatmulPreferenceDestroy": (c_void_p,),
    "cublasLtMatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, POINTER(Heuristic), POINTER(c_int)),
    "cublasLtMatmul": (*[c_void_p] * 14, c_size_t, c_void_p),
}


def orders(node: Node, given: Sequence[Order]) -> tuple[Order, ...] | None:
    """Layouts in which a product is a batch of matrices, as near to those given as can be."""
    equation = Equation.parse(node.params["equation"])
    sizes = equation.sizes(*(operand.shape for operand in node.inputs))
    if node.dtype not in FLOATS or prod(sizes[n] for n in equation.summed) <= DEEPEST_INLINED:
        return None
    left, right = (
        [own[axis] for axis in order] for own, order in zip(equation, given, strict=False)
    )
    larger = left if node.inputs[0].size >= node.inputs[1].size else right
    batch = [label for label in larger if label in equation.batch]
    summed = [label for label in larger if label in equation.summed]
    rows = [label for label in left if label in equation.rows]
    columns = [label for label in right if label in equation.columns]

    def arranged(own: str, lying: Sequence[str], outer: list[str], inner: list[str]) -> Order:
        last = [label for label in lying if sizes[label] > 1 and label not in batch][-1:]
        if last and last[0] in outer:
            outer, inner = inner, outer
        return tuple(own.index(label) for label in batch + outer + inner)

    return (
        arranged(equation.left, left, rows, summed),
        arranged(equation.right, right, summed, columns),
        arranged(equation.result, equation.result, rows, columns),
    )


class Matmul(NamedTuple):
    """D (m by n) = A (m by k) times B (k by n), all dense and column-major unless transposed."""

    dtype: DType
    batch: int
    m: int
    n: int
    k: int
    transpose_a: bool
    transpose_b: bool
    swapped: bool
    """Whether A is the product's right factor, as it is when the result is row-major."""
    bias: bool = False
    """Whether a third input, of m elements, is added to each column."""
    relu: bool = False

    @staticmethod
    def of(kernel: Kernel) -> Matmul:
        node, call = kernel.nodes[-1], kernel.body[-1]
        equation = Equation.parse(node.params["equation"])
        sizes = equation.sizes(*(operand.shape for operand in node.inputs))
        accesses = [each.attribute for each in (*(kernel.body[n] for n in call.args[:2]), call)]
        a, b, d = (
            next((n for n, step in zip(own, at.strides, strict=True) if step == 1 < sizes[n]), "?")
            for own, at in zip(equation, accesses, strict=True)
        )  # the label that runs fastest in each
        m, n, swapped = equation.rows, equation.columns, d in equation.columns
        if swapped:
            a, b, m, n = b, a, n, m
        counts = [prod(map(sizes.__getitem__, g)) for g in (equation.batch, m, n, equation.summed)]
        batch, rows, columns, k = counts
        epilogue = len(call.args) > 2, node.params.get("relu", False)
        return Matmul(node.dtype, batch, rows, columns, k, a not in m, b in n, swapped, *epilogue)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The elements of one matrix in each of the call's buffers."""
        factors = self.m * self.k, self.k * self.n
        return *factors[:: -1 if self.swapped else 1], *[self.m] * self.bias, self.m * self.n

    def __str__(self) -> str:
        flags = "NT"[self.transpose_a] + "NT"[self.transpose_b]
        sizes = f"m={self.m} n={self.n} k={self.k} {self.dtype}"
        return f"cuBLASLt: {self.batch} x {flags} {sizes}{' bias' * self.bias}{' relu' * self.relu}"


class CublasLt:
    """A handle on the present device, whose products all go to one stream."""

    def __init__(self, library: Any, stream: int) -> None:
        self.library, self.stream = library, stream
        for name, parameters in SIGNATURES.items():
            getattr(library, name).argtypes = parameters
        library.cublasLtGetStatusString.restype = ctypes.c_char_p
        self.handle = self.create("cublasLtCreate")

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.library, name)(*arguments):
            reason = self.library.cublasLtGetStatusString(status).decode()
            raise RunError(f"{name} failed on the GPU: {reason}")

    def create(self, name: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made

    def described(self, kind: str, *arguments: Any, attributes: dict[int, Any]) -> c_void_p:
        made = self.create(f"cublasLt{kind}Create", *arguments)
        for key, value in attributes.items():
            self.set(kind, made, key, value)
        return made

    def set(self, kind: str, descriptor: c_void_p, key: int, value: Any) -> None:
        size = ctypes.sizeof(value)
        self.call(f"cublasLt{kind}SetAttribute", descriptor, key, byref(value), size)


class PlannedBatches:
    """A product of any number of matrices, in as many calls as that takes."""

    def __init__(self, blas: CublasLt, matmul: Matmul, tf32: bool) -> None:
        batch = matmul.batch
        counts = {at: min(MOST_BATCHES, batch - at) for at in range(0, batch, MOST_BATCHES)}
        plans = {n: PlannedMatmul(blas, matmul._replace(batch=n), tf32) for n in {*counts.values()}}
        self._calls = [(first, plans[count]) for first, count in counts.items()]
        self._strides = [size * matmul.dtype.itemsize for size in matmul.sizes]
        self.workspace_bytes = max(each.workspace_bytes for each in plans.values())

    def __call__(self, addresses: Sequence[int], workspace: int) -> None:
        for first, planned in self._calls:
            moved = zip(addresses, self._strides, strict=True)
            planned([address + first * stride for address, stride in moved], workspace)


class PlannedMatmul:
    """Sums in at least float32, partial sums too, in an order that is the same in every run."""

    def __init__(self, blas: CublasLt, matmul: Matmul, tf32: bool) -> None:
        self._blas, self._matmul = blas, matmul
        dtype, _, m, n, k, transpose_a, transpose_b, *_ = matmul
        compute = {
            float64: CUBLAS_COMPUTE_64F,
            float32: CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else CUBLAS_COMPUTE_32F,
        }.get(dtype, CUBLAS_COMPUTE_32F)
        flags: dict[int, Any] = {
            CUBLASLT_MATMUL_DESC_TRANSA: c_int32(CUBLAS_OP_T if transpose_a else CUBLAS_OP_N),
            CUBLASLT_MATMUL_DESC_TRANSB: c_int32(CUBLAS_OP_T if transpose_b else CUBLAS_OP_N),
        }
        if matmul.bias:
            epilogue = CUBLASLT_EPILOGUE_RELU_BIAS if matmul.relu else CUBLASLT_EPILOGUE_BIAS
            flags[CUBLASLT_MATMUL_DESC_EPILOGUE] = c_uint32(epilogue)
            # The heuristic only looks at how this is aligned.
            flags[CUBLASLT_MATMUL_DESC_BIAS_POINTER] = c_void_p(ALIGNMENT)
        scale_type = DATA_TYPES[widened(dtype)]
        self._operation = blas.described("MatmulDesc", compute, scale_type, attributes=flags)
        self._a = self._layout(*((k, m) if transpose_a else (m, k)))
        self._b = self._layout(*((n, k) if transpose_b else (k, n)))
        self._d = self._layout(m, n)
        scalar = ctypes.c_double if dtype == float64 else ctypes.c_float
        self._one, self._zero = scalar(1), scalar(0)
        self._choice = self._choose()
        self.workspace_bytes: int = self._choice.workspaceSize

    def __call__(self, addresses: Sequence[int], workspace: int) -> None:
        a, b, *bias, d = addresses
        if self._matmul.swapped:
            a, b = b, a
        blas = self._blas
        if bias:
            pointer = c_void_p(bias[0])
            blas.set("MatmulDesc", self._operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer)
        blas.call(
            "cublasLtMatmul",
            *(blas.handle, self._operation, byref(self._one), a, self._a, b, self._b),
            *(byref(self._zero), d, self._d, d, self._d, byref(self._choice.algo)),
            *(workspace, self.workspace_bytes, blas.stream),
        )

    def _layout(self, rows: int, columns: int) -> c_void_p:
        batched = {
            CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: c_int32(self._matmul.batch),
            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: c_int64(rows * columns),
        }
        shape = DATA_TYPES[self._matmul.dtype], rows, columns, rows
        return self._blas.described(
            "MatrixLayout", *shape, attributes=batched if self._matmul.batch > 1 else {}
        )

    def _choose(self) -> Heuristic:
        blas, (dtype, batch, m, n, k, *_) = self._blas, self._matmul

        def aligned(elements: int) -> c_uint32:
            return c_uint32(gcd(ALIGNMENT, elements * dtype.itemsize if batch > 1 else 0))

        wishes = {
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: c_uint64(MOST_WORKSPACE),
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: c_uint32(
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
            ),
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: aligned(m * k),
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: aligned(k * n),
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: aligned(m * n),
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: aligned(m * n),
        }
        preference = blas.described("MatmulPreference", attributes=wishes)
        choice, found = Heuristic(), c_int()
        status = blas.library.cublasLtMatmulAlgoGetHeuristic(
            *(blas.handle, self._operation, self._a, self._b, self._d, self._d),
            *(preference, 1, byref(choice), byref(found)),
        )
        blas.call("cublasLtMatmulPreferenceDestroy", preference)
        if status or not found.value:
            raise RunError(f"this GPU has no algorithm for {self._matmul} (status {status})")
        return choice
