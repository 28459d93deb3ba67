"""Everything that a training step reads or changes, as arrays by name.

The model's variables go by their own names. All other names start with a part and a slash.
"""

import random
from collections import Counter
from collections.abc import Mapping
from math import isnan
from typing import Any, TypeAlias

import numpy as np

from mstrain import nn
from mstrain.core import Parameter
from mstrain.core import random as draws
from mstrain.core.dtypes import FLOATS, Array
from mstrain.errors import UsageError
from mstrain.train.build.experiment import Experiment

Arrays: TypeAlias = dict[str, Array]

_NUMPY, _PYTHON, _SPARES = "random/numpy", "random/python", "random/spare_normals"


def variables_of(experiment: Experiment) -> dict[str, Parameter]:
    """Names follow from the config alone, and so hold in every mode and on every device."""
    step = experiment.step
    parts: dict[str, nn.Cell | None] = {"optimizer": step.optimizer, "ema": experiment.average}
    if isinstance(step, nn.TrainOneStepWithLossScaleCell):
        parts["scale"] = step.loss_scaling_manager
    variables = experiment.objective.parameters_dict()
    taken = set(variables.values())
    repeats: Counter[str] = Counter()
    for part, cell in parts.items():
        for variable in () if cell is None else cell.get_parameters():
            if variable not in taken:
                name = f"{part}/{variable.name}"
                repeats[name] += 1  # a plugin may give two slots one name
                variables[name if repeats[name] == 1 else f"{name}#{repeats[name]}"] = variable
    return variables | {"random/key": draws.key, "random/counter": draws.counter}


def model_of(experiment: Experiment) -> Arrays:
    """What a model file holds, as it is now."""
    return {name: each.asnumpy() for name, each in experiment.objective.parameters_dict().items()}


def capture(experiment: Experiment) -> Arrays:
    arrays = {name: each.asnumpy() for name, each in variables_of(experiment).items()}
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
    """The name of a variable that has diverged. A constant such as a mask may hold infinities."""
    for name, variable in variables_of(experiment).items():
        if variable.dtype in FLOATS:
            array = arrays[name]
            if (~np.isfinite(array) if variable.requires_grad else np.isnan(array)).any():
                return name
    return None


def restore(experiment: Experiment, arrays: Mapping[str, Array]) -> None:
    variables = variables_of(experiment)
    for name, variable in variables.items():
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != variable.spec:
            raise UsageError(
                f"it has no `{name}` of shape {variable.shape} in {variable.dtype};"
                " has a plugin's code changed?"
            )
    for name, variable in variables.items():
        variable.set_data(arrays[name])
    *words, position = arrays[_NUMPY].tolist()
    normal, python_normal = (None if isnan(each) else each for each in arrays[_SPARES].tolist())
    np.random.set_state(("MT19937", np.array(words), position, normal is not None, normal or 0.0))
    random.setstate((random.getstate()[0], tuple(arrays[_PYTHON].tolist()), python_normal))
