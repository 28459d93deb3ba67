"""The cell that a config's list of cells becomes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from mstrain.config.network import INPUT, Reference
from mstrain.core import Tensor
from mstrain.errors import UsageError
from mstrain.nn import Cell

References: TypeAlias = tuple[Reference, ...]
Value = TypeVar("Value")


class Sequential(Cell):
    """Calls each child on the outputs of the earlier ones that it names."""

    def __init__(self, wiring: Mapping[str, References], outputs: References) -> None:
        """The children are inserted afterwards, under the names in `wiring`."""
        super().__init__()
        self._wiring, self._outputs = tuple(wiring.items()), outputs

    def construct(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        values = {INPUT: inputs}
        for name, references in self._wiring:
            values[name] = as_tensors(getattr(self, name)(*select(values, references)))
        outputs = select(values, self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs


def select(values: Mapping[str, Sequence[Value]], references: References) -> tuple[Value, ...]:
    """Return the values that the references name, in order."""
    selected: list[Value] = []
    for name, position in references:
        if position is None:
            selected += values[name]
        elif isinstance(position, int) and position < len(values[name]):
            selected.append(values[name][position])
        else:
            raise UsageError(
                f"there is no `{name}.{position}`: positions count from 0,"
                f" and `{name}` has {len(values[name])}"
            )
    return tuple(selected)


def as_tensors(result: Any) -> tuple[Tensor, ...]:
    """Return a cell's outputs as a tuple, also if there is only one."""
    if isinstance(result, Tensor):
        return (result,)
    if isinstance(result, tuple | list) and result and all(isinstance(x, Tensor) for x in result):
        return tuple(result)
    raise UsageError(
        f"construct must return a tensor or a flat tuple of tensors, not {type(result).__name__}"
    )
