"""Keeping batches that are too small for their statistics away from BatchNorm."""

from mstrain.config import Config
from mstrain.core.shapes import Spec
from mstrain.nn.layers.normalization import BatchNorm
from mstrain.train.build.objective import Objective
from mstrain.train.build.shape_inference import outputs_of

FEWEST_ROWS = 8
"""A shorter last batch would give the moving statistics a last push in the wrong direction."""


def drops_remainder(config: Config, objective: Objective, samples: int) -> bool:
    """Whether each epoch leaves out the samples that do not fill a batch."""
    size = config.data.batch_size
    if samples < size or not (left := samples % size):
        return False
    if config.data.drop_remainder is not None:
        return config.data.drop_remainder
    is_short = left < FEWEST_ROWS * config.train.micro_batches and (left == 1 or 2 * left < size)
    return is_short and bool(_by_batch(objective))


def check_batch_statistics(config: Config, objective: Objective, batch: tuple[Spec, ...]) -> None:
    """Refuse a BatchNorm that sees one value a channel, as it would turn every input into 0."""
    rows = batch[0].shape[0]
    if rows >= 2 * config.train.micro_batches or not (norms := _by_batch(objective)):
        return
    for path, (output,) in outputs_of(norms, objective, batch).items():
        if set(output.shape[2:]) <= {1}:
            raise config.data.entry.location_of("batch_size").error(
                f"the BatchNorm `{path}` would see one value a channel, and so erase its input;"
                " give each batch or micro-batch at least 2 samples, or use LayerNorm"
            )


def _by_batch(objective: Objective) -> dict[str, BatchNorm]:
    return {
        path: cell
        for path, cell in objective.predictor.network.cells_and_names()
        if isinstance(cell, BatchNorm) and cell.use_batch_statistics is not False
    }
