"""MindSpore's learning rates as cells, which are called with the number of steps taken."""

from math import pi
from typing import Any

from mstrain import ops
from mstrain.core import Tensor, float32
from mstrain.nn.cell import Cell
from mstrain.ops.arguments import count
from mstrain.ops.tabulated import Rule, Tabulated, classes_from


class LearningRateSchedule(Cell):
    """The base class of a rate whose `construct` takes the step."""


class TabulatedRate(Tabulated, LearningRateSchedule):
    def construct(self, global_step: Any) -> Any:
        return self.compute(Tensor(global_step, float32))


def _exponential(
    learning_rate: float, decay_rate: float, decay_steps: int, is_stair: bool = False
) -> Any:
    span = count("decay_steps", decay_steps)
    return lambda step: learning_rate * decay_rate ** (step // span if is_stair else step / span)


def _cosine(min_lr: float, max_lr: float, decay_steps: int) -> Any:
    span = count("decay_steps", decay_steps)
    return lambda step: min_lr + (max_lr - min_lr) * (1 + ops.cos(pi * _share(step, span))) / 2


def _polynomial(
    learning_rate: float,
    end_learning_rate: float,
    decay_steps: int,
    power: float,
    update_decay_steps: bool = False,
) -> Any:
    span = count("decay_steps", decay_steps)

    def rate(step: Tensor) -> Tensor:
        stretched = span * ops.ceil(step / span).clamp(min=1) if update_decay_steps else span
        left = (1 - _share(step, stretched)) ** power
        return end_learning_rate + (learning_rate - end_learning_rate) * left

    return rate


def _warm_up(learning_rate: float, warmup_steps: int) -> Any:
    span = count("warmup_steps", warmup_steps)
    return lambda step: learning_rate * _share(step, span)


def _share(step: Tensor, span: Tensor | int) -> Tensor:
    return ops.minimum(step / span, 1)


RULES: dict[str, Rule] = {
    "CosineDecayLR": _cosine,
    "ExponentialDecayLR": _exponential,
    "PolynomialDecayLR": _polynomial,
    "WarmUpLR": _warm_up,
}

globals().update(classes_from(RULES, TabulatedRate, __name__))
__all__ = ["LearningRateSchedule"]
__all__ += RULES
