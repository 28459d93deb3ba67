"""Guards: checks that the Python state which a graph was traced with is unchanged."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

from mstrain.core.scope import edits
from mstrain.runtime.pytree import static_key


class Guard(NamedTuple):
    """The graph is right as long as `read()` gives `expected`."""

    read: Callable[[], Any]
    expected: Any
    subject: str
    """Names the guarded state in an error message."""


class Guards:
    """The guards of one graph, grouped by when they must be checked."""

    def __init__(self) -> None:
        self.counted: list[Guard] = []
        """Guards on attributes, checked only after the edit counter has advanced."""
        self.polled: list[Guard] = []
        """Guards on globals, closures, containers and plain objects, checked at every call."""
        self.generators: list[Guard] = []
        """Guards on random generators, checked only for draws during the trace."""
        self.preconditions: Counter[Callable[[int], None]] = Counter()
        self._checked_at = -1

    def hold(self) -> bool:
        """Whether the graph still does what the Python code would."""
        if self._checked_at != (count := edits.count):
            if _first_broken(self.counted):
                return False
            self._checked_at = count
        return not _first_broken(self.polled)

    def side_effect(self) -> Guard | None:
        """Return a guard that the traced code broke. Call it during or right after the trace."""
        return _first_broken(chain(self.generators, self.polled, self.counted))


def same(first: Any, second: Any) -> bool:
    """Whether a graph built for one value is right for the other."""
    if type(first) is type(second) is tuple:
        return len(first) == len(second) and (
            all(map(is_, first, second)) or all(map(same, first, second))
        )
    return first is second or static_key(first) == static_key(second)


def _first_broken(guards: Iterable[Guard]) -> Guard | None:
    for guard in guards:
        read, expected, _ = guard
        if (found := read()) is not expected and not same(found, expected):
            return guard
    return None
