"""Everything that a training step reads or changes, as arrays by name.

The model's variables go by their own names. All other names start with a part and a slash.
"""

import random
from collections import Counter
from collections.abc import Mapping
from math import isnan
from typing import Any

import numpy as np

from mstrain import nn
from mstrain.core import Parameter
from mstrain.core import random as draws
from mstrain.core.dtypes import FLOATS, Array, uint8
from mstrain.errors import UsageError
from mstrain.runs.array_file import Arrays, is_finite, pieces
from mstrain.train.build.experiment import Experiment

_EMA = "ema"
_NUMPY, _PYTHON, _SPARES = "random/numpy", "random/python", "random/spare_normals"


def variables_of(experiment: Experiment) -> dict[str, Parameter]:
    """Return the state's variables by name. Names are the same in every mode and device."""
    step = experiment.step
    parts: dict[str, nn.Cell | None] = {"optimizer": step.optimizer, _EMA: experiment.average}
    if isinstance(step, nn.TrainOneStepWithLossScaleCell):
        parts["scale"] = step.loss_scaling_manager
    variables = experiment.model.saved.parameters_dict()
    taken = set(experiment.objective.get_parameters())
    repeats: Counter[str] = Counter()
    for part, cell in parts.items():
        for variable in () if cell is None else cell.get_parameters():
            if variable not in taken:
                name = f"{part}/{variable.name}"
                repeats[name] += 1  # a plugin may give two slots one name
                variables[name if repeats[name] == 1 else f"{name}#{repeats[name]}"] = variable
    return variables | {"random/key": draws.key, "random/counter": draws.counter}


def model_of(experiment: Experiment) -> Arrays:
    """Return what a model file holds. The arrays are not copies, and last until the next step."""
    return {name: each.peek() for name, each in experiment.model.saved.parameters_dict().items()}


def capture(experiment: Experiment) -> dict[str, Array]:
    """Return the whole state. The arrays are not copies, and last until the next step."""
    arrays = {name: each.peek() for name, each in variables_of(experiment).items()}
    # In pynative mode a plugin may draw from these generators.
    numpy_state: Any = np.random.get_state()
    _, words, position, has_normal, normal = numpy_state
    _, python_words, python_normal = random.getstate()
    return arrays | {
        _NUMPY: np.array([*words, position], np.uint32),
        _PYTHON: np.array(python_words, np.uint32),
        _SPARES: np.array([normal if has_normal else None, python_normal], np.float64),
    }


def first_not_finite(experiment: Experiment, arrays: Mapping[str, Array]) -> str | None:
    """Name a variable that has diverged. A constant such as a mask may hold infinities."""
    for name, variable in variables_of(experiment).items():
        if variable.dtype in FLOATS and not is_finite(arrays[name], not variable.requires_grad):
            return name
    return None


def restore(experiment: Experiment, arrays: Arrays) -> None:
    variables = variables_of(experiment)
    _check_fit(variables, arrays)
    assign(variables, arrays)
    (*words, position), spares, python_words = (
        np.frombuffer(b"".join(pieces(arrays[name])), arrays[name].dtype).tolist()
        for name in (_NUMPY, _SPARES, _PYTHON)
    )
    normal, python_normal = (None if isnan(each) else each for each in spares)
    np.random.set_state(("MT19937", np.array(words), position, normal is not None, normal or 0.0))
    random.setstate((random.getstate()[0], tuple(python_words), python_normal))


def restore_published(model: nn.Cell, arrays: Arrays) -> None:
    """Load a checkpoint's weights for inference: the moving averages, if it has any."""
    variables = model.parameters_dict()
    _check_fit(variables, arrays)
    averaged = (name for name in variables if f"{_EMA}/{name}" in arrays)
    assign(variables, {**arrays, **{name: arrays[f"{_EMA}/{name}"] for name in averaged}})


def _check_fit(variables: Mapping[str, Parameter], arrays: Arrays) -> None:
    for name, variable in variables.items():
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != variable.spec:
            raise UsageError(
                f"it has no `{name}` of shape {variable.shape} in {variable.dtype};"
                " has a plugin's code changed?"
            )


def assign(variables: Mapping[str, Parameter], arrays: Arrays) -> None:
    """Assign in place, so that the old values and the new are never in memory together."""
    for name, variable in variables.items():
        room, start = variable.storage().reshape(-1).view(uint8), 0
        for piece in pieces(arrays[name]):
            room[start : (start := start + len(piece))] = np.frombuffer(piece, uint8)
