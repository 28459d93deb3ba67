"""The compiler: simplify a graph, choose layouts, lower to kernels, fuse, order and allocate."""

from mstrain.compiler.explain import Explanation, KernelSummary
from mstrain.compiler.plan import Plan, Target, make_plan

__all__ = ["Explanation", "KernelSummary", "Plan", "Target", "make_plan"]
