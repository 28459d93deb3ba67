"""MindSpore's helpers that give one learning rate a step. Their rates move once an epoch."""

from collections.abc import Sequence

import numpy as np

from mstrain.core.dtypes import Array
from mstrain.errors import UsageError
from mstrain.nn.schedules import (
    ConstantSchedule,
    CosineSchedule,
    ExponentialSchedule,
    PiecewiseSchedule,
    PolynomialSchedule,
    Schedule,
)
from mstrain.ops.arguments import count

__all__ = [
    "cosine_decay_lr",
    "exponential_decay_lr",
    "piecewise_constant_lr",
    "polynomial_decay_lr",
    "warmup_lr",
]


def piecewise_constant_lr(milestone: Sequence[int], learning_rates: Sequence[float]) -> list[float]:
    """learning_rates[i] up to step milestone[i]; the list ends at the last milestone.

    >>> piecewise_constant_lr([1, 3], [0.5, 0.25])
    [0.5, 0.25, 0.25]
    """
    if len(milestone) != len(learning_rates) or len(milestone) == 0:
        raise UsageError("give one learning rate for each milestone, and at least one")
    curve = PiecewiseSchedule(milestone, learning_rates, total_steps=milestone[-1])
    return _sampled(curve, np.arange(milestone[-1]))


def exponential_decay_lr(
    learning_rate: float,
    decay_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    is_stair: bool = False,
) -> list[float]:
    """learning_rate * decay_rate ** (epoch / decay_epoch); `is_stair` floors the exponent."""
    periods = _epochs(total_step, step_per_epoch) / count("decay_epoch", decay_epoch)
    curve = ExponentialSchedule(learning_rate, decay_rate, total_steps=total_step)
    return _sampled(curve, np.floor(periods) if is_stair else periods)


def polynomial_decay_lr(
    learning_rate: float,
    end_learning_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    power: float,
    update_decay_epoch: bool = False,
) -> list[float]:
    """A polynomial fall over `decay_epoch` epochs.

    With `update_decay_epoch`, the end moves to the next multiple of `decay_epoch` once passed.
    """
    progress = _epochs(total_step, step_per_epoch) / count("decay_epoch", decay_epoch)
    if update_decay_epoch:
        progress /= np.maximum(np.ceil(progress), 1)
    curve = PolynomialSchedule(learning_rate, end_learning_rate, power, total_steps=1)
    return _sampled(curve, progress)


def cosine_decay_lr(
    min_lr: float, max_lr: float, total_step: int, step_per_epoch: int, decay_epoch: int
) -> list[float]:
    """Half a cosine wave over `decay_epoch` epochs."""
    curve = CosineSchedule(max_lr, min_lr, total_steps=count("decay_epoch", decay_epoch))
    return _sampled(curve, _epochs(total_step, step_per_epoch))


def warmup_lr(
    learning_rate: float, total_step: int, step_per_epoch: int, warmup_epoch: int
) -> list[float]:
    """A linear rise over `warmup_epoch` epochs. The whole first epoch has a rate of 0."""
    warmup = count("warmup_epoch", warmup_epoch)
    curve = ConstantSchedule(learning_rate, total_steps=total_step, warmup_steps=warmup)
    return _sampled(curve, _epochs(total_step, step_per_epoch) - 1)


def _epochs(total_step: int, step_per_epoch: int) -> Array:
    return np.arange(count("total_step", total_step)) // count("step_per_epoch", step_per_epoch)


def _sampled(curve: Schedule, positions: Array) -> list[float]:
    return list(map(float, curve.at(positions)))
