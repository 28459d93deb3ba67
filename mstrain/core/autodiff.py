"""Reverse-mode differentiation, of any order, in either mode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from mstrain.core import primitives
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import FLOATS
from mstrain.core.graph import Origin
from mstrain.core.scope import scope
from mstrain.core.tensor import Tensor


class Record(NamedTuple):
    primitive: Primitive
    inputs: tuple[Tensor, ...]
    params: dict[str, Any]
    result: Tensor
    origin: Origin


class Tape:
    """Remembers the operations that depend on its sources.

    Every differentiation has its own tape. An outer tape records an inner one's backward pass
    like any other computation, which is all that higher orders need.
    """

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self.sources = [source.value() for source in sources]
        self._dependent = {source for source in self.sources if source.dtype in FLOATS}
        self._records: list[Record] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with scope.changed(tapes=(*scope.tapes, self)):
            yield

    def record(
        self,
        primitive: Primitive,
        inputs: tuple[Tensor, ...],
        params: dict[str, Any],
        result: Tensor,
    ) -> None:
        if result.dtype in FLOATS and not self._dependent.isdisjoint(inputs):
            origin = scope.origin if result.node is None else result.node.origin
            self._dependent.add(result)
            self._records.append(Record(primitive, inputs, params, result, origin))

    def reaches(self, output: Tensor) -> bool:
        """Whether the output was computed from a source."""
        return output.value() in self._dependent

    def gradients(self, outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor]:
        """For each source, the gradient of sum(output * seed) over all outputs.

        A seed has its output's shape and dtype. This uses the tape up, so that each saved
        activation is freed as soon as the backward pass has gone by it.
        """
        totals: dict[Tensor, Tensor] = {}

        def accumulate(tensor: Tensor, gradient: Tensor | None) -> None:
            if gradient is not None:
                totals[tensor] = totals[tensor] + gradient if tensor in totals else gradient

        # Gradients follow the dtypes that the forward pass chose, whatever cell encloses them.
        with scope.changed(precision=None, origin=scope.origin):
            for output, seed in zip(outputs, seeds, strict=True):
                if self.reaches(output):
                    accumulate(output.value(), seed.value())
            while self._records:
                primitive, inputs, params, result, origin = self._records.pop()
                self._dependent.discard(result)
                if (grad := totals.pop(result, None)) is None:
                    continue
                scope.origin = origin._replace(backward=True)
                for position, tensor in enumerate(inputs):
                    if tensor in self._dependent:
                        part = primitive.gradient(position, grad, result, *inputs, **params)
                        accumulate(tensor, part)
            return [
                totals[source] if source in totals else primitives.full_like(source, 0)
                for source in self.sources
            ]
