"""Choosing parameters by name patterns, and holding some still."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from mstrain import nn
from mstrain.config.located import Location
from mstrain.config.suggestions import advice
from mstrain.core import Parameter
from mstrain.nn.layers.normalization import BatchNorm


def matching(pattern: str, parameters: Collection[Parameter], location: Location) -> set[Parameter]:
    """Return the parameters that match by their own or a parent's name. Raise if none does."""
    found = {
        each
        for each in parameters
        if fnmatchcase(each.name, pattern) or fnmatchcase(each.name, f"{pattern}.*")
    }
    if not found:
        names = [each.name for each in parameters]
        raise location.error(f"no parameter matches `{pattern}`{advice(pattern, names)}")
    return found


def freeze(network: nn.Cell, patterns: Sequence[str], location: Location) -> set[Parameter]:
    """Freeze what the patterns match, in order. One that starts with `!` takes matches out."""
    parameters = list(network.get_parameters())
    frozen = set(parameters) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        found = matching(pattern.removeprefix("!"), parameters, location)
        frozen = frozen - found if pattern.startswith("!") else frozen | found
    hold_still(network, frozen)
    return frozen


def hold_still(network: nn.Cell, frozen: set[Parameter]) -> None:
    """A BatchNorm whose statistics are frozen normalizes by them, in training too."""
    for parameter in frozen:
        parameter.requires_grad = False
    for _, cell in network.cells_and_names():
        if isinstance(cell, BatchNorm) and frozen & {cell.moving_mean, cell.moving_variance}:
            cell.use_batch_statistics = False
