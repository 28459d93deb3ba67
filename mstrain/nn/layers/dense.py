"""The fully connected layer."""

from typing import Any

from mstrain import ops
from mstrain.core import Tensor, float32, register
from mstrain.core.shapes import Spec
from mstrain.errors import UsageError
from mstrain.nn.cell import Cell
from mstrain.nn.initializers import Init, weight_and_bias
from mstrain.nn.layers.activations import ActivationName, get_activation
from mstrain.nn.layers.shape_inference import size_along
from mstrain.ops.arguments import accepting, count

__all__ = ["Dense"]


@register
class Dense(Cell):
    """x @ weight.T + bias on the last axis, then the activation, if any.

    >>> Dense(3, 2, weight_init="ones", bias_init=0.5)(Tensor([[1.0, 2.0, 3.0]])).tolist()
    [[6.5, 6.5]]
    """

    favours_half = True
    adapter: Cell | None = None
    """Its result for x is added before the activation. `add_lora` sets it."""

    @accepting(dtype=float32)
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        has_bias: bool = True,
        activation: ActivationName | Cell | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = count("in_channels", in_channels)
        self.out_channels = count("out_channels", out_channels)
        self.has_bias = has_bias
        self.weight, self.bias = weight_and_bias(
            (self.out_channels, self.in_channels), weight_init, out_channels, bias_init, has_bias
        )
        if isinstance(activation, type):
            raise UsageError(f"activation takes a cell, not its class: {activation.__name__}()")
        self.activation = get_activation(activation) if isinstance(activation, str) else activation

    @classmethod
    def infer_arguments(cls, *input_specs: Spec) -> dict[str, Any]:
        return {"in_channels": size_along(-1, cls, input_specs[0])}

    def construct(self, x: Tensor) -> Tensor:
        y = ops.dense(x, self.weight, self.bias)
        if self.adapter is not None:
            y = y + self.adapter(x)
        return y if self.activation is None else self.activation(y)

    def extend_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, has_bias={self.has_bias}"
