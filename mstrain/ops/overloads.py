"""The helpers with which MindSpore's programs apply a function to each parameter."""

from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

from mstrain.core import Tensor
from mstrain.errors import UsageError
from mstrain.ops.arguments import only

__all__ = ["HyperMap", "Map", "MultitypeFuncGraph", "partial"]

TYPES: dict[str, Any] = {
    "Bool": bool,
    "Dictionary": dict,
    "Function": Callable,
    "List": list,
    "None": type(None),
    "Number": Number,
    "String": str,
    "Tensor": Tensor,
    "Tuple": tuple,
}


class MultitypeFuncGraph:
    """A function with one version for each list of argument types."""

    def __init__(self, name: str, read_value: bool = False) -> None:
        self.name = name
        self._versions: list[tuple[tuple[Any, ...], Callable[..., Any]]] = []

    def register(self, *type_names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Add a version. One for a type that mstrain lacks, such as RowTensor, is never chosen."""

        def add(function: Callable[..., Any]) -> Callable[..., Any]:
            self._versions.append((tuple(TYPES.get(name, ()) for name in type_names), function))
            return function

        return add

    def __call__(self, *args: Any) -> Any:
        for types, function in self._versions:
            if len(types) == len(args) and all(map(isinstance, args, types)):
                return function(*args)
        found = ", ".join(type(each).__name__ for each in args)
        raise UsageError(f"{self.name} has no version for ({found}); register one")


class Map:
    """Applies a function to sequences, item by item. It is given here, or first in each call."""

    def __init__(self, ops: Callable[..., Any] | None = None, reverse: bool = False) -> None:
        only("reverse", reverse, False)
        self.function = ops

    def __call__(self, *args: Any) -> Any:
        function, *sequences = args if self.function is None else (self.function, *args)
        return tuple(self._apply(function, items) for items in zip(*sequences, strict=True))

    def _apply(self, function: Callable[..., Any], items: tuple[Any, ...]) -> Any:
        return function(*items)


class HyperMap(Map):
    """As `Map`, and goes down into nested sequences."""

    def _apply(self, function: Callable[..., Any], items: tuple[Any, ...]) -> Any:
        return (
            HyperMap(function)(*items) if isinstance(items[0], tuple | list) else function(*items)
        )
