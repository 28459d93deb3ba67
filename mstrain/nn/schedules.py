"""Learning rates that move with the step.

Each curve is written once, in tensor arithmetic. The compiled step evaluates it in float32, and
`rates` and the per-epoch lists evaluate it on the host in float64.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import pi
from typing import Any

import numpy as np

from mstrain.core import Tensor, primitives, register
from mstrain.core.dtypes import FLOATS, Array, float32, float64
from mstrain.core.scope import scope
from mstrain.errors import UsageError
from mstrain.nn.cell import Cell
from mstrain.ops.arguments import count, not_negative, positive

__all__ = [
    "ConstantSchedule",
    "CosineSchedule",
    "ExponentialSchedule",
    "OneCycleSchedule",
    "PiecewiseSchedule",
    "PolynomialSchedule",
    "Schedule",
]

ONE_CYCLE_RISE = 0.3
"""The share of a one-cycle run that is spent rising, unless a warm-up is given."""


class Schedule(Cell):
    """A warm-up to `max_lr`, and then the curve that a subclass gives in `decay`.

    Of W warm-up steps, step i (from 1) uses i / W of the peak. Called with the number of steps
    taken so far, a schedule gives the next step's rate. Subclasses pass the keyword arguments
    on as `**timing`.
    """

    registry_kind = "schedule"

    def __init__(
        self,
        max_lr: float,
        *,
        total_steps: int,
        steps_per_epoch: int = 1,
        warmup_steps: int = 0,
        warmup_epochs: float = 0,
    ) -> None:
        super().__init__()
        self.max_lr = not_negative("max_lr", max_lr)
        self.total_steps = count("total_steps", total_steps)
        self.steps_per_epoch = count("steps_per_epoch", steps_per_epoch)
        if warmup_steps and warmup_epochs:
            raise UsageError("give warmup_steps or warmup_epochs, not both")
        from_epochs = round(not_negative("warmup_epochs", warmup_epochs) * steps_per_epoch)
        self.warmup_steps = count("warmup_steps", warmup_steps, least=0) or from_epochs

    def decay(self, steps: Tensor) -> Tensor:
        """The rate at `steps` steps after the warm-up. `steps` is a float tensor from 0 up."""
        raise UsageError(f"{type(self).__name__} has no decay method; define one")

    def progress(self, steps: Tensor) -> Tensor:
        """Return the fraction of the decay that `steps` covers. Past `total_steps` it is 1."""
        return primitives.minimum(steps / max(self.total_steps - self.warmup_steps, 1), 1)

    def construct(self, global_step: Tensor) -> Tensor:
        with scope.changed(precision=None):
            step = global_step if global_step.dtype in FLOATS else global_step.astype(float32)
            if not (warmup := self.warmup_steps):
                return self.decay(step)
            rising = (step + 1) / warmup * self.max_lr
            falling = self.decay(primitives.maximum(step - warmup, 0))
            return primitives.where(step < warmup, rising, falling)

    def rates(self, steps: int | None = None) -> Array:
        """The rate of each of the first `steps` steps, by default `total_steps`, in float64."""
        return self.at(np.arange(self.total_steps if steps is None else steps))

    def at(self, steps: Array) -> Array:
        """The rates after these numbers of steps, in float64."""
        rates: Tensor = self.construct(Tensor(steps, float64))
        return rates.asnumpy()


@register("constant")
class ConstantSchedule(Schedule):
    """max_lr throughout."""

    def decay(self, steps: Tensor) -> Tensor:
        return primitives.full_like(steps, self.max_lr)


@register("cosine")
class CosineSchedule(Schedule):
    """Half a cosine wave from max_lr down to min_lr.

    >>> CosineSchedule(1.0, total_steps=4, warmup_steps=2).rates()
    array([0.5, 1. , 1. , 0.5])
    """

    def __init__(self, max_lr: float, min_lr: float = 0.0, **timing: Any) -> None:
        super().__init__(max_lr, **timing)
        self.min_lr = _floor(min_lr, max_lr)

    def decay(self, steps: Tensor) -> Tensor:
        height = (1 + primitives.cos(self.progress(steps) * pi)) / 2
        return self.min_lr + (self.max_lr - self.min_lr) * height


@register("one_cycle")
class OneCycleSchedule(CosineSchedule):
    """A linear rise to max_lr over the warm-up, by default 30% of the run; then a cosine to 0."""

    def __init__(self, max_lr: float, **timing: Any) -> None:
        super().__init__(max_lr, **timing)
        self.warmup_steps = self.warmup_steps or round(ONE_CYCLE_RISE * self.total_steps)


@register("polynomial")
class PolynomialSchedule(Schedule):
    """min_lr + (max_lr - min_lr) * (1 - progress) ** power"""

    def __init__(
        self, max_lr: float, min_lr: float = 0.0, power: float = 1.0, **timing: Any
    ) -> None:
        super().__init__(max_lr, **timing)
        self.min_lr, self.power = _floor(min_lr, max_lr), positive("power", power)

    def decay(self, steps: Tensor) -> Tensor:
        return self.min_lr + (self.max_lr - self.min_lr) * (1 - self.progress(steps)) ** self.power


@register("exponential")
class ExponentialSchedule(Schedule):
    """max_lr * decay_rate ** epochs, with fractions of an epoch."""

    def __init__(self, max_lr: float, decay_rate: float, **timing: Any) -> None:
        super().__init__(max_lr, **timing)
        self.decay_rate = positive("decay_rate", decay_rate)

    def decay(self, steps: Tensor) -> Tensor:
        return self.max_lr * self.decay_rate ** (steps / self.steps_per_epoch)


@register("piecewise")
class PiecewiseSchedule(Schedule):
    """values[i] until milestones[i] epochs of the run have passed; the last value then stays."""

    def __init__(self, milestones: Sequence[float], values: Sequence[float], **timing: Any) -> None:
        if len(values) == 0 or len(values) - len(milestones) not in (0, 1):
            raise UsageError(
                f"{len(milestones)} milestones need {len(milestones) + 1} values, one before each"
                f" and one after the last, not {len(values)}"
            )
        if any(later <= earlier for earlier, later in pairwise([0, *milestones])):
            raise UsageError(f"milestones must be above 0 and rise, unlike {list(milestones)}")
        self.values = tuple(not_negative("each of values", value) for value in values)
        self.milestones = tuple(positive("each of milestones", each) for each in milestones)
        super().__init__(values[0], **timing)

    def decay(self, steps: Tensor) -> Tensor:
        rate = primitives.full_like(steps, self.values[0])
        for milestone, value in zip(self.milestones, self.values[1:], strict=False):
            start = round(milestone * self.steps_per_epoch) - self.warmup_steps
            rate = primitives.where(steps < start, rate, value)
        return rate


def _floor(min_lr: float, max_lr: float) -> float:
    if not_negative("min_lr", min_lr) > max_lr:
        raise UsageError(f"min_lr {min_lr} is above max_lr {max_lr}; swap them")
    return float(min_lr)
