"""A config's `train.lora`: which layers get adapters, and what else stays trainable."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from mstrain import nn
from mstrain.config.located import Location
from mstrain.config.settings import Lora
from mstrain.config.suggestions import advice
from mstrain.core import Parameter, ParameterTuple
from mstrain.models.published.heads import Classifier
from mstrain.models.published.network import Pretrained
from mstrain.nn.lora import add_lora
from mstrain.train.build.freeze import hold_still


class Saved(nn.Cell):
    """Stands for a network in files that hold only some of its parameters."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        super().__init__(auto_prefix=False)
        self.saved = ParameterTuple(parameters)


def apply_lora(network: nn.Cell, settings: Lora, location: Location) -> None:
    """Only the adapters and the head are trained. A published language model's head is not."""
    layers = {x: [path] for path, x in network.cells_and_names() if isinstance(x, nn.Dense)}
    head: nn.Cell | None = next(reversed(layers), None)
    if isinstance(network, Pretrained):
        head = network.head if isinstance(network.head, Classifier) else None
        for weight in network.weights():
            if isinstance(weight.owner, nn.Dense) and weight.attribute == "weight":
                layers[weight.owner].append(weight.name.removesuffix(".weight"))
    trained = set() if head is None else set(head.get_parameters())
    layers = {dense: names for dense, names in layers.items() if dense.weight not in trained}
    if not layers:
        raise location.error("the network has no Dense but its head to adapt; use `freeze`")
    chosen = {x for each in settings.targets or ["*"] for x in _matching(each, layers, location)}
    hold_still(network, set(network.get_parameters()) - trained)
    alpha = settings.scaling_alpha
    add_lora(network, (x for x in layers if x in chosen), settings.rank, alpha, settings.dropout)
    for path, parameter in network.parameters_and_names():
        parameter.name = path


def _matching(target: str, layers: dict[nn.Dense, list[str]], location: Location) -> list[nn.Dense]:
    """A target is the end of a layer's name, ours or the published one."""
    found = [
        dense
        for dense, names in layers.items()
        if any(fnmatchcase(f".{name}", f"*.{target}") for name in names)
    ]
    if not found:
        endings = {name.rpartition(".")[2]: 0 for names in layers.values() for name in names}
        raise location.error(f"no Dense matches the target `{target}`{advice(target, endings)}")
    return found
