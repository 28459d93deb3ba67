"""Convolutions on cuDNN, through its graph front end, with channels last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mstrain.compiler.kernel import Kernel
from mstrain.core import primitives as p
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import DType, bfloat16, float16, float32, float64, widened
from mstrain.core.shapes import Order, Shape, dense_strides
from mstrain.errors import RunError

CHANNELS_LAST: Order = (0, 2, 3, 1)
PASSES: dict[Primitive, tuple[str, str, str]] = {
    p.conv: ("conv_fprop", "image", "weight"),
    p.conv_input_grad: ("conv_dgrad", "loss", "filter"),
    p.conv_weight_grad: ("conv_wgrad", "image", "loss"),
}
"""The front end's method, and its names for the two inputs."""
DATA_TYPES = {float16: "HALF", bfloat16: "BFLOAT16", float32: "FLOAT", float64: "DOUBLE"}
MOST_WORKSPACE = 1 << 30


class Convolution(NamedTuple):
    primitive: Primitive
    dtype: DType
    shapes: tuple[Shape, ...]
    """Of the two inputs and the result. The groups follow from them."""
    geometry: p.Geometry

    @staticmethod
    def of(kernel: Kernel) -> Convolution:
        node = kernel.nodes[-1]
        assert node.primitive is not None
        shapes = tuple(each.shape for each in (*node.inputs, node))
        return Convolution(node.primitive, node.dtype, shapes, node.params["geometry"])

    def __str__(self) -> str:
        left, right, result = self.shapes
        return f"cuDNN: {PASSES[self.primitive][0]} of {left} and {right} to {result} {self.dtype}"


class PlannedConvolution:
    """`device` is what tells the front end about the GPU: a `handle`, or else a description."""

    def __init__(
        self, cudnn: Any, convolution: Convolution, tf32: bool, deterministic: bool, **device: Any
    ) -> None:
        self._handle = device.get("handle")
        self._graph, self._tensors = _graph(cudnn, convolution, device)
        shunned = ["DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"]
        shunned += ["NONDETERMINISTIC"] * deterministic
        shunned += ["TENSOR_CORE"] * (convolution.dtype == float32 and not tf32)
        shunned += ["WINOGRAD", "FFT"] * convolution.geometry.direct
        graph = self._graph
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            # Deselecting works only on plans that exist already.
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in shunned])
            graph.deselect_workspace_greater_than(MOST_WORKSPACE)
            graph.check_support()
            graph.build_plans()
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise RunError(
                f"this GPU has no {'deterministic ' * deterministic}algorithm for {convolution},"
                f" {convolution.geometry}: {reason}"
            ) from None
        self.workspace_bytes: int = graph.get_workspace_size()

    def __call__(self, addresses: Sequence[int], workspace: int) -> None:
        operands = dict(zip(self._tensors, addresses, strict=True))
        self._graph.execute(operands, workspace, handle=self._handle)


def _graph(cudnn: Any, convolution: Convolution, device: dict[str, Any]) -> tuple[Any, list[Any]]:
    primitive, dtype, (*inputs, shape), geometry = convolution
    stored, summed = (getattr(cudnn.data_type, DATA_TYPES[t]) for t in (dtype, widened(dtype)))
    graph = cudnn.pygraph(
        io_data_type=stored, intermediate_data_type=summed, compute_data_type=summed, **device
    )
    method, *names = PASSES[primitive]
    operands = [graph.tensor(dim=list(each), stride=_strides(each)) for each in inputs]
    result = getattr(graph, method)(
        **dict(zip(names, operands, strict=True)),
        pre_padding=[before for before, _ in geometry.padding],
        post_padding=[after for _, after in geometry.padding],
        stride=list(geometry.stride),
        dilation=list(geometry.dilation),
    )
    result.set_output(True).set_dim(list(shape)).set_stride(_strides(shape))
    return graph, [*operands, result]


def _strides(shape: Shape) -> list[int]:
    return list(dense_strides(shape, CHANNELS_LAST))
