"""Cells that hold a sequence of other cells, named by their positions."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Self, overload

from mstrain.nn.cell import Cell
from mstrain.nn.members import name_attribute

__all__ = ["CellList", "SequentialCell"]


class CellList(Cell):
    """A list of cells. It has no computation of its own."""

    def __init__(self, cells: Iterable[Cell] = (), auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        self.extend(cells)

    def name_cells(self) -> dict[str, Cell]:
        """Only the sequence itself, not the cells that a subclass keeps in a plain list."""
        return {name: member for name, member in self._members if isinstance(member, Cell)}

    def __len__(self) -> int:
        return len(self.cells())

    def __iter__(self) -> Iterator[Cell]:
        return iter(self.cells())

    @overload
    def __getitem__(self, index: int) -> Cell: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Cell:
        if not isinstance(index, slice):
            return self.cells()[index]
        part = type(self)(auto_prefix=False)  # its parameters keep the names they have here
        return part.extend(self.cells()[index])

    def __setitem__(self, index: int, cell: Cell) -> None:
        self._insert(list(self.name_cells())[index], cell)

    def append(self, cell: Cell) -> Self:
        taken = self.name_cells()  # a dict of cells may have used the next number
        self._insert(next(name for name in map(str, count(len(taken))) if name not in taken), cell)
        return self

    def insert(self, index: int, cell: Cell) -> None:
        """Put the cell before position `index`, and renumber those after it."""
        cells = self.cells()
        cells.insert(index, cell)
        self._refill(cells)

    def __delitem__(self, index: int | slice) -> None:
        cells = self.cells()
        del cells[index]
        self._refill(cells)

    def _refill(self, cells: list[Cell]) -> None:
        for name in self.name_cells():
            delattr(self, name)
        self.extend(cells)

    def extend(self, cells: Iterable[Cell]) -> Self:
        for cell in list(cells):
            self.append(cell)
        return self

    def _insert(self, name: str, cell: Cell) -> None:
        self.insert_child_to_cell(name, cell)
        if self._auto_prefix and self.path:  # the list is already part of a network
            name_attribute(self, f"{self.path}.{name}", cell)


class SequentialCell(CellList):
    """Feeds each cell's result to the next. Takes cells, a list of them, or a dict by name."""

    def __init__(
        self, *cells: Cell | Iterable[Cell] | Mapping[str, Cell], auto_prefix: bool = True
    ) -> None:
        super().__init__(auto_prefix=auto_prefix)
        for item in cells:
            if isinstance(item, Mapping):
                for name, cell in item.items():
                    self._insert(name, cell)
            elif isinstance(item, Cell) or not isinstance(item, Iterable):
                self.append(item)
            else:
                self.extend(item)

    def construct(self, x: Any) -> Any:
        for cell in self.cells():
            x = cell(x)
        return x
