"""CUDA source, written line by line. Whatever opens a brace is a context manager."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Builder:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = ""

    def __str__(self) -> str:
        return "".join(self._lines)

    def line(self, text: str) -> None:
        self._lines.append(f"{self._indent}{text}\n")

    def do(self, statement: str) -> None:
        self.line(f"{statement};")

    def let(self, c_type: str, name: str, value: str) -> str:
        self.do(f"const {c_type} {name} = {value}")
        return name

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.line("}")

    @contextmanager
    def when(self, *conditions: str) -> Iterator[None]:
        """Open an `if` on all the conditions. Empty strings are left out."""
        if joined := all_of(*conditions):
            with self.block(f"if ({joined})"):
                yield
        else:
            yield

    @contextmanager
    def loop(self, name: str, count: int, unrolled: bool = False) -> Iterator[str]:
        if unrolled:
            self.line("#pragma unroll")
        with self.block(f"for (int {name} = 0; {name} < {count}; ++{name})"):
            yield name


def all_of(*conditions: str) -> str:
    return " && ".join(filter(None, conditions))


def linear(offset: int, *terms: tuple[str, int]) -> str:
    """The offset plus each name times its factor."""
    products = [name if factor == 1 else f"{name} * {factor}" for name, factor in terms if factor]
    return " + ".join([*products, str(offset)] if offset or not products else products)
