"""A vector for each sample, from within a trained network."""

from typing import Any, NoReturn

from mstrain import nn
from mstrain.core import Tensor, float32
from mstrain.errors import UsageError
from mstrain.models.published.network import Pretrained
from mstrain.train.build.objective import Predictor


class _Reached(Exception):
    """Leaves the network with the input of its head."""


class Embedder(nn.Cell):
    """Gives what the last Dense takes or, for a published model, what its `embed` gives."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(auto_prefix=False)
        self.predictor = predictor

    def __call__(self, *inputs: Tensor) -> Any:
        if isinstance(network := self.predictor.network, Pretrained):
            return super().__call__(*inputs)
        layers = [cell for _, cell in network.cells_and_names() if isinstance(cell, nn.Dense)]
        if not layers:
            raise UsageError("embeddings are what the last Dense takes, and this network has none")
        head: nn.Cell = layers[-1]
        head.construct = _leave
        try:
            return super().__call__(*inputs)
        finally:
            del head.construct

    def construct(self, *inputs: Tensor) -> tuple[Tensor]:
        network, arguments = self.predictor.network, self.predictor.network_arguments(inputs)
        if isinstance(network, Pretrained):
            return (network.embed(*arguments).astype(float32),)
        try:
            network(*arguments)
        except _Reached as reached:
            return (reached.args[0].reshape(len(inputs[0]), -1).astype(float32),)
        raise UsageError("embeddings are what the last Dense takes, and it is never called")


def _leave(x: Tensor) -> NoReturn:
    raise _Reached(x)
