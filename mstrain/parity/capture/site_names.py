"""Name an experiment's cells and variables as a verdict shows them."""

from typing import NamedTuple

from mstrain.core import Parameter, random
from mstrain.core.scope import PACKAGE_FOLDER
from mstrain.nn import Cell, Optimizer
from mstrain.parity.capture.hooks import LOSS, OPTIMIZER
from mstrain.parity.checks.tensors import Site
from mstrain.runtime.pytree import tensors_in
from mstrain.train.build.experiment import Experiment

NETWORK = "network"


class CellInfo(NamedTuple):
    type: str
    source: str
    """The config's line for the cell, or for the nearest cell around it that has one."""
    definition: str
    """For a plugin's cell, the line at which its code starts."""


class SiteNames:
    """Names the parts of an experiment, and tells each cell its name for the hooks."""

    def __init__(self, experiment: Experiment) -> None:
        objective, optimizer = experiment.objective, experiment.step.optimizer
        self.cells = {path or NETWORK: cell for path, cell in experiment.network.cells_and_names()}
        if objective.criterion is not None:
            for path, cell in objective.criterion.loss.cells_and_names(LOSS):
                self.cells[f"({path})" if path in self.cells else path] = cell
        self.infos: dict[str, CellInfo] = {}
        for name, cell in self.cells.items():
            around = self.infos.get(name.rpartition(".")[0] or NETWORK)
            self.infos[name] = _info(cell, around.source if around else "")
        self.infos.setdefault(OPTIMIZER, _info(optimizer, ""))

        self._owners = {
            variable: name
            for name, cell in reversed(self.cells.items())
            for variable in _held_by(cell)
        }
        self._owners_by_name = {variable.name: name for variable, name in self._owners.items()}
        self.weights = {
            weight: Site("gradient", self._owners.get(weight, NETWORK), weight.name, scaled=True)
            for weight in optimizer.parameters
        }
        self.variables: dict[Site, Parameter] = {}
        held = [each for _, cell in experiment.step.cells_and_names() for each in _held_by(cell)]
        for variable in dict.fromkeys([*held, random.key, random.counter]):
            site = self._site_of(variable)
            while site in self.variables:
                site = site._replace(occurrence=site.occurrence + 1)
            self.variables[site] = variable
        self.trained = [site for site, each in self.variables.items() if each in self.weights]

        for name, cell in self.cells.items():
            cell.hook_name = "cell", name
        objective.hook_name = "objective", NETWORK if objective.criterion is None else LOSS
        optimizer.hook_name = "optimizer", OPTIMIZER

    def _site_of(self, variable: Parameter) -> Site:
        name = variable.name
        if variable in self.weights:
            return Site("update", self.weights[variable].cell, name)
        if variable in self._owners or variable is random.counter:
            return Site("forward", self._owners.get(variable, NETWORK), name)
        # An average has its weight's name, and a slot ends in it, as `moments.fc.weight` does.
        if name in self._owners_by_name:
            return Site("update", self._owners_by_name[name], f"average of {name}")
        return Site("update", self._owners_by_name.get(name.partition(".")[2], OPTIMIZER), name)


def _held_by(cell: Cell) -> list[Parameter]:
    """Return the cell's own variables, including those in plain containers."""
    return [each for each in tensors_in(vars(cell)) if isinstance(each, Parameter)]


def _info(cell: Cell, inherited_source: str) -> CellInfo:
    method = type(cell).apply if isinstance(cell, Optimizer) else type(cell).construct
    code = getattr(method, "__code__", None)
    definition = ""
    if code is not None and not code.co_filename.startswith(PACKAGE_FOLDER):
        definition = f"{code.co_filename}:{code.co_firstlineno}"
    source = cell.source if isinstance(cell.source, str) else ""
    return CellInfo(type(cell).__name__, source or inherited_source, definition)
