"""Hooks that see, and may replace, each tensor that enters or leaves a cell, and its gradient.

Only the tapes know where a tensor was hooked, so a hook adds nothing to a graph. A gradient that
passes such a point is hooked in turn, which covers derivatives of any order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mstrain.core import Parameter, Tensor, primitives
from mstrain.core.autodiff import Tape
from mstrain.core.control.loop import run_loop
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import FLOATS, Array, DType
from mstrain.core.executor import evaluate
from mstrain.core.graph import Graph
from mstrain.core.scope import scope
from mstrain.core.shapes import Spec
from mstrain.parity.checks.tensors import Phase, Site
from mstrain.parity.checks.tolerances import narrowest
from mstrain.runtime.pytree import as_results, map_tensors, tensors_in

Role: TypeAlias = Literal["cell", "objective", "optimizer"]

LOSS, OPTIMIZER = "loss", "optimizer"
STEPPED = frozenset({primitives.floor, primitives.floor_div, primitives.mod})


class Decision(NamedTuple):
    """A discontinuous operation, such as the comparison in ReLU's or pooling's gradient."""

    cell: str
    backward: bool
    primitive: str
    occurrence: int = 0


class Hooks:
    """The dispatcher's hook for one pass. Subclasses override `visit` and `decide`."""

    def __init__(self, weights: Mapping[Parameter, Site], training: bool) -> None:
        """`weights` has the site of each of the optimizer's parameters, in its order."""
        self._weights, self._training = weights, training
        self._objective_tape: Tape | None = None
        self._sources: dict[Tensor, Site] = {}
        self._enclosing: list[str] = []
        self._seen: Counter[Site | Decision] = Counter()
        self._precisions: dict[Tensor, DType | None] = {}
        self.in_subgraphs = _SubgraphHook()

    def visit(self, site: Site, tensor: Tensor, precision: DType | None) -> Array | None:
        """Inspect a tensor. Return an array to replace its values."""
        return None

    def decide(self, decision: Decision, operands: Sequence[Tensor]) -> Sequence[Array] | None:
        """Inspect a decision. Return other operands to compute it again from those."""
        return None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with scope.changed(hook=self, tapes=()):
            yield

    def after_primitive(
        self, primitive: Primitive, inputs: tuple[Tensor, ...], params: Any, result: Tensor
    ) -> Tensor:
        if primitive is run_loop:  # its results are as coarse as anything inside it
            inside = _dtypes_in(params["loop"].body)
            self._precisions[result] = narrowest(*inside, *map(self._precision, inputs))
            return result
        if result.dtype in FLOATS:
            precision = narrowest(result.dtype, *map(self._precision, inputs))
            if precision != result.dtype:
                self._precisions[result] = precision
        jumps = result.dtype not in FLOATS or primitive in STEPPED
        if jumps and inputs and inputs[0].dtype in FLOATS:
            kind = Decision(scope.origin.cell, scope.origin.backward, primitive.name)
            operands = self.decide(kind._replace(occurrence=self._count(kind)), inputs)
            if operands is not None:
                retaken = evaluate(primitive, operands, params, result.spec)
                return Tensor.wrap(laid_out_like(result, retaken))
        return result

    def call_cell(
        self, name: tuple[Role, str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        call = {"cell": self.cell, "objective": self.objective, "optimizer": self.optimizer}
        return call[name[0]](name[1], forward, args, kwargs)

    def after_backward(self, tape: Tape, gradients: list[Tensor]) -> list[Tensor]:
        """Hook the weights' gradients before clipping, which would spread one fault over all."""
        if tape is not self._objective_tape:
            return gradients
        pairs = zip(tape.sources, gradients, strict=True)
        return [self._hook(gradient, self._sources[source]) for source, gradient in pairs]

    def in_subgraph(self) -> _SubgraphHook:
        return self.in_subgraphs

    def cell(self, name: str, construct: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        caller = self._enclosing[-1] if self._enclosing else name
        args, kwargs = self._hook_all((args, kwargs), "input", name, maker=caller, user=name)
        self._enclosing.append(name)
        result = as_results(construct(*args, **kwargs))
        self._enclosing.pop()
        return self._hook_all(result, "output", name, maker=name, user=caller)

    def objective(self, name: str, construct: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if scope.tapes:
            self._objective_tape = scope.tapes[-1]
            self._sources = {weight.value(): site for weight, site in self._weights.items()}
        return self._hook(construct(*args, **kwargs), Site(self._phase("forward"), name, LOSS))

    def optimizer(self, _: str, construct: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = [
            self._hook(gradient, Site("update", site.cell, f"final gradient of {site.tensor}"))
            for gradient, site in zip(args[0], self._weights.values(), strict=True)
        ]
        return construct(given)

    def gradient_at(self, site: Site, gradient: Tensor, maker: str) -> Tensor:
        """Hook a gradient, which flows from the tensor's consumer to the cell that produced it."""
        name = f"gradient of {site.tensor}"
        scaled = not scope.tapes
        at = Site(self._phase("gradient"), maker, name, site.holder, site, scaled)
        return self._hook(gradient, at, user=site.cell)

    def _hook_all(self, tree: Any, noun: str, holder: str, maker: str, user: str) -> Any:
        # A tensor that is passed twice stays one tensor, as attention can tell the difference.
        tensors = list(dict.fromkeys(each for each in tensors_in(tree) if type(each) is Tensor))
        hooked = {}
        for position, tensor in enumerate(tensors):
            name = noun if len(tensors) == 1 else f"{noun} {position}"
            hooked[tensor] = self._hook(
                tensor, Site(self._phase("forward"), maker, name, holder), user
            )
        return map_tensors(lambda each: hooked.get(each, each), tree)

    def _hook(self, tensor: Tensor, site: Site, user: str | None = None) -> Tensor:
        site = site._replace(occurrence=self._count(site))
        values = self.visit(site, tensor, self._precision(tensor))
        result = tensor.detached() if values is None else Tensor.wrap(values)
        result.is_feature = tensor.is_feature
        for tape in scope.tapes:
            tape.record(_HookPoint(self, site, user), (tensor,), {}, result)
        return result

    def _phase(self, in_training: Phase) -> Phase:
        return in_training if self._training else "eval"

    def _precision(self, tensor: Tensor) -> DType | None:
        return narrowest(self._precisions.get(tensor, tensor.dtype))

    def _count(self, key: Site | Decision) -> int:
        self._seen[key] += 1
        return self._seen[key] - 1


class _SubgraphHook:
    """Only notes the cells that a traced loop or branch calls, as no graph returns their values."""

    def __init__(self) -> None:
        self.cells: set[str] = set()

    def after_primitive(
        self, primitive: Primitive, inputs: tuple[Tensor, ...], params: Any, result: Tensor
    ) -> Tensor:
        return result

    def call_cell(
        self, name: tuple[Role, str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self.cells.add(name[1])
        return forward(*args, **kwargs)

    def after_backward(self, tape: Tape, gradients: list[Tensor]) -> list[Tensor]:
        return gradients

    def in_subgraph(self) -> _SubgraphHook:
        return self


def _dtypes_in(graph: Graph) -> Iterator[DType]:
    for node in graph.nodes:
        yield from _dtypes_in(node.params["loop"].body) if node.primitive is run_loop else ()
        yield node.dtype


def laid_out_like(tensor: Tensor, values: Array) -> Array:
    """Copy the values into the tensor's dtype and layout, so that no new kernel is compiled."""
    copy = np.empty_like(tensor.array())
    with np.errstate(all="ignore"):
        copy[...] = values
    return copy


class _HookPoint(Primitive):
    has_kernels = False

    def __init__(self, hooks: Hooks, site: Site, user: str | None) -> None:
        super().__init__("hook")
        self._hooks, self._site, self._user = hooks, site, user

    def infer(self, x: Tensor) -> Spec:
        return x.spec

    def reference(self, x: Array) -> Array:
        return x

    def gradient(self, _: int, grad: Tensor, *__: Tensor) -> Tensor:
        return grad if self._user is None else self._hooks.gradient_at(self._site, grad, self._user)
