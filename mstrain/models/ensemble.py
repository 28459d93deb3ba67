"""Many perceptrons that share their matrices, after TabM (Gorishniy et al., 2025)."""

from itertools import pairwise
from math import log
from typing import Any, Literal, TypeAlias

import numpy as np

from mstrain import ops
from mstrain.core import Parameter, Tensor, float32
from mstrain.core.random import weight_generator
from mstrain.nn.cell import Cell
from mstrain.nn.layers import CellList, Dense, Dropout
from mstrain.nn.layers.activations import ActivationName
from mstrain.ops.arguments import count

Scores: TypeAlias = Literal["values", "softmax", "sigmoid"]


class Ensemble(Cell):
    """A network whose `construct` gives (batch, members, outputs) if `each_member` is true.

    A run trains each member by its own loss, as members that are trained by the loss of their
    average overfit together. Otherwise `construct` gives that average.
    """

    scores: Scores = "values"
    """What the loss takes the outputs for. Of logits, the probabilities are averaged."""

    def averaged(self, members: Tensor) -> Tensor:
        members = members.astype(float32)
        if self.scores == "softmax":
            return ops.logsumexp(ops.log_softmax(members, -1), 1) - log(members.shape[1])
        if self.scores == "sigmoid":
            yes, no = (ops.logsumexp(-ops.softplus(each), 1) for each in (-members, members))
            return yes - no
        return members.mean(1)


class SharedPerceptrons(Cell):
    """Takes (batch, in_channels) and gives (batch, members, out_channels).

    The members differ in the factors by which they scale the input, and the input of the head.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        members: int,
        hidden: tuple[int, ...],
        dropout: float,
        activation: ActivationName = "relu",
    ) -> None:
        super().__init__()
        widths = [in_channels, *(count("a hidden width", width) for width in hidden)]
        self.input_scale = _random_signs(count("members", members), in_channels)
        self.head_scale = _random_signs(members, widths[-1])
        self.layers = CellList(
            Dense(before, after, activation=activation) for before, after in pairwise(widths)
        )
        self.dropout = Dropout(p=dropout)
        self.head = Dense(widths[-1], out_channels)

    def construct(self, x: Tensor) -> Any:
        x = x[:, None] * self.input_scale
        for layer in self.layers:
            x = self.dropout(layer(x))
        return self.head(x * self.head_scale)


def _random_signs(*shape: int) -> Parameter:
    return Parameter(weight_generator().choice(np.array([-1, 1], float32), shape))
