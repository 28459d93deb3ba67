"""Replace compound operations by primitives, or by routines that a target emits whole."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from mstrain.compiler.graph.rewrite import Rule, Rules, rewrite
from mstrain.core.compound import Compound
from mstrain.core.dispatch import Primitive
from mstrain.core.dtypes import Array
from mstrain.core.graph import Graph
from mstrain.core.shapes import Spec
from mstrain.core.tensor import Tensor


class Routine(Primitive):
    """A kernel with loops of its own, in `tasks` tasks. It reads its inputs with any strides.

    `problem` tells the target what to emit. Only a target's own rules make routines.
    """

    has_kernels = False

    def infer(self, *_: Tensor, result: Spec, problem: Hashable, tasks: int) -> Spec:
        return result

    def reference(self, *arrays: Array, **params: Any) -> Array:
        raise NotImplementedError("the compound operation that it stands for is its reference")


def expanded(graph: Graph, special: Rules | None = None) -> Graph:
    """Decompose each compound operation. For a target, its `special` rules come first."""

    def rule_for(primitive: Primitive) -> Rule | None:
        if not isinstance(primitive, Compound) or (special and primitive.is_lowered):
            return None

        def expand(*inputs: Tensor, **params: Any) -> Tensor:
            rule = special(primitive) if special else None
            result = rule(*inputs, **params) if rule else None
            return primitive.decomposed(*inputs, **params) if result is None else result

        return expand

    has_any = any(isinstance(node.primitive, Compound) for node in graph.nodes)
    return rewrite(graph, rule_for) if has_any else graph
