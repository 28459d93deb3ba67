"""The multilayer perceptron."""

from itertools import pairwise
from math import prod
from typing import Annotated, Any, ClassVar

from annotated_types import MaxLen

from mstrain.core import Tensor, register
from mstrain.core.shapes import Spec
from mstrain.nn.cell import Cell
from mstrain.nn.layers import CellList, Dense, Dropout
from mstrain.nn.layers.activations import ActivationName
from mstrain.ops.arguments import count


@register("mlp")
class MLP(Cell):
    """Dense layers of the hidden widths on the flattened input, then a linear head."""

    search_space: ClassVar = {"hidden": [[64], [256], [128, 128], [256, 128], [256, 256, 256]]}

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        hidden: Annotated[tuple[int, ...], MaxLen(1000)] = (256, 128),
        activation: ActivationName = "relu",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        widths = [in_channels, *(count("a hidden width", width) for width in hidden)]
        self.layers = CellList(
            Dense(before, after, activation=activation) for before, after in pairwise(widths)
        )
        self.dropout = Dropout(p=dropout)
        self.fc = Dense(widths[-1], count("num_classes", num_classes))

    @classmethod
    def infer_arguments(cls, *input_specs: Spec) -> dict[str, Any]:
        return {"in_channels": prod(input_specs[0].shape[1:])}

    def construct(self, x: Tensor) -> Any:
        x = x.reshape(len(x), prod(x.shape[1:]))
        for layer in self.layers:
            x = self.dropout(layer(x))
        return self.fc(x)
