"""Starting a network from stored weights, all of which must fit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mstrain import nn
from mstrain.errors import UsageError
from mstrain.interchange import storage
from mstrain.interchange.matching import Match, is_training_state, listed, match
from mstrain.interchange.named_axes import NamedAxis

LOSS_PREFIX = "loss."
"""Marks the parameters of a trainable loss in a run's model file."""


def load_weights(network: nn.Cell, source: str, axes: Sequence[NamedAxis] = ()) -> list[str]:
    """Give the network the weights in a file, a run's folder or a Hugging Face model.

    Rows and columns along the `axes` go where their names are now. A head for another number of
    classes keeps its initial values, and the returned notes say so. Any other mismatch raises,
    and then the network is unchanged.
    """
    found = _fitted(network, storage.locate(source), source, strict=False, axes=axes)
    for parameter, value in found.values.items():
        # A constant such as a mask may hold infinities.
        if (~np.isfinite(value) if parameter.requires_grad else np.isnan(value)).any():
            raise UsageError(f"{source} has NaN or infinity in `{parameter.name}`")
    found.assign()
    return found.notes


def restore_weights(network: nn.Cell, path: Path) -> None:
    """Load weights that must match the network's names, shapes and dtypes exactly."""
    _fitted(network, path, str(path), strict=True).assign()


def _fitted(
    network: nn.Cell, path: Path, source: str, strict: bool, axes: Sequence[NamedAxis] = ()
) -> Match:
    arrays = {name: each for name, each in storage.read(path).items() if not isinstance(each, str)}
    try:
        found = match(network, arrays, strict, axes)
    except UsageError as error:
        raise UsageError(f"{source} does not fit: {error}") from None
    extra = [n for n in found.unused if not (is_training_state(n) or n.startswith(LOSS_PREFIX))]
    # New adapters change nothing yet, so weights from before they were added fit.
    missing = [name for name in found.missing if strict or ".adapter." not in name]
    faults = [f"it lacks {listed(missing)}"] if missing else []
    faults += [f"the network has no {listed(extra)}"] if extra else []
    if faults:
        raise UsageError(
            f"{source} does not fit: {', and '.join(faults)};"
            " give the network the cells and names that it had when the weights were saved"
        )
    return found
