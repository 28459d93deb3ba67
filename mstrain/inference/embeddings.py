"""A vector for each sample, from within a trained network."""

from dataclasses import replace
from typing import Any, NoReturn

from mstrain import nn
from mstrain.core import Tensor, float32
from mstrain.core.dtypes import Array
from mstrain.errors import UsageError
from mstrain.inference.load import OpenRun
from mstrain.models.published.network import Pretrained
from mstrain.tasks import Task
from mstrain.train.build.objective import Objective, Predictor


def as_embedding(run: OpenRun) -> OpenRun:
    """Return a view of the run whose predictions are its embeddings."""
    run.check_single("an embedding")
    own, predictor = run.model.objective, run.model.objective.predictor
    embedder = _Embedder(predictor.preparation, predictor.network, predictor.arguments)
    objective = Objective(embedder, own.criterion, own.has_labels)
    return replace(run, model=replace(run.model, objective=objective, task=_Vectors(run.data)))


class _Vectors(Task):
    def predict(self, output: Array) -> Array:
        return output

    def columns(self, output: Array) -> dict[str, Array]:
        return {f"embedding_{number}": each for number, each in enumerate(output.T)}


class _Reached(Exception):
    """Leaves the network with the input of its head."""


class _Embedder(Predictor):
    """Gives what the last Dense takes or, for a published model, what its `embed` gives."""

    def __call__(self, *inputs: Tensor) -> Any:
        if isinstance(self.network, Pretrained):
            return super().__call__(*inputs)
        layers = [cell for _, cell in self.network.cells_and_names() if isinstance(cell, nn.Dense)]
        if not layers:
            raise UsageError("embeddings are what the last Dense takes, and this network has none")
        head: nn.Cell = layers[-1]
        head.construct = _leave
        try:
            return super().__call__(*inputs)
        finally:
            del head.construct

    def construct(self, *inputs: Tensor) -> tuple[Tensor]:
        arguments = self.network_arguments(inputs)
        if isinstance(self.network, Pretrained):
            return (self.network.embed(*arguments).astype(float32),)
        try:
            self.network(*arguments)
        except _Reached as reached:
            return (reached.args[0].reshape(len(inputs[0]), -1).astype(float32),)
        raise UsageError("embeddings are what the last Dense takes, and it is never called")


def _leave(x: Tensor) -> NoReturn:
    raise _Reached(x)
