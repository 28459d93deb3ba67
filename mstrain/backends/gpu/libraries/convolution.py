"""Convolutions and their gradients on cuDNN."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from mstrain.backends.gpu.libraries.cudnn import PlannedGraph
from mstrain.compiler.kernel import Kernel
from mstrain.core import primitives as p
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import HALVES, DType, float32
from mstrain.core.shapes import Order, Shape, dense_strides, row_major

CHANNELS_LAST: Order = (0, 2, 3, 1)
PASSES: dict[Primitive, tuple[str, str, str]] = {
    p.conv: ("conv_fprop", "image", "weight"),
    p.conv_input_grad: ("conv_dgrad", "loss", "filter"),
    p.conv_weight_grad: ("conv_wgrad", "image", "loss"),
}
"""The front end's method, and its names for the two inputs."""
USUAL_WORKSPACE = 1 << 30


def order_for(dtype: DType, tf32: bool) -> Order:
    """Tensor cores take channels last. The other engines would transpose that, there and back."""
    return CHANNELS_LAST if dtype in HALVES or (dtype == float32 and tf32) else row_major(4)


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

    @property
    def most_workspace(self) -> int:
        """Good engines copy their operands, so a fixed limit would deny them to large batches."""
        return max(USUAL_WORKSPACE, 2 * sum(map(prod, self.shapes)) * self.dtype.itemsize)

    def __str__(self) -> str:
        left, right, result = self.shapes
        return f"cuDNN: {PASSES[self.primitive][0]} of {left} and {right} to {result} {self.dtype}"


class PlannedConvolution(PlannedGraph):
    def __init__(
        self, cudnn: Any, convolution: Convolution, tf32: bool, deterministic: bool, **device: Any
    ) -> None:
        primitive, dtype, (*inputs, shape), geometry = convolution
        super().__init__(cudnn, dtype, device)

        def strides(shape: Shape) -> list[int]:
            return list(dense_strides(shape, order_for(dtype, tf32)))

        method, *names = PASSES[primitive]
        operands = [self._graph.tensor(dim=list(each), stride=strides(each)) for each in inputs]
        result = getattr(self._graph, method)(
            **dict(zip(names, operands, strict=True)),
            pre_padding=[before for before, _ in geometry.padding],
            post_padding=[after for _, after in geometry.padding],
            stride=list(geometry.stride),
            dilation=list(geometry.dilation),
        )
        result.set_output(True).set_dim(list(shape)).set_stride(strides(shape))
        self._places = {tensor: (n, 0) for n, tensor in enumerate([*operands, result])}
        shunned = ["DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"]
        shunned += ["NONDETERMINISTIC"] * deterministic
        shunned += ["TENSOR_CORE"] * (dtype == float32 and not tf32)
        shunned += ["WINOGRAD", "FFT"] * geometry.direct
        wanted = f"{'deterministic ' * deterministic}algorithm for {convolution}, {geometry}"
        self._plan(wanted, shunned, convolution.most_workspace)
