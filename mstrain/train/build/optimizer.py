"""Building a config's optimizer, and the training step around it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mstrain import nn
from mstrain.config.keys import REQUIRED, keys_of
from mstrain.config.located import Location
from mstrain.config.optimization import (
    DynamicScale,
    Group,
    LearningRate,
    OptimizerSpec,
    ScheduleSpec,
)
from mstrain.config.settings import Train
from mstrain.core import Parameter
from mstrain.core.dtypes import Array
from mstrain.nn.optimizers.base import as_groups
from mstrain.train.build.freeze import matching
from mstrain.train.parallel import alone


def resolve_optimizer(
    spec: OptimizerSpec, steps: int, total_steps: int, in_float16: bool
) -> OptimizerSpec:
    """Fill in the defaults that depend on the run. A list of rates must cover `steps`."""

    def resolved(rate: LearningRate | None, location: Location) -> LearningRate | None:
        if isinstance(rate, list) and len(rate) < steps:
            raise location.error(
                f"the learning rate list has {len(rate):,} values, but the run has {steps:,}"
                " steps; give one value a step, or a schedule"
            )
        if isinstance(rate, ScheduleSpec):
            return rate.with_defaults(total_steps=total_steps)
        return rate

    rate = spec.learning_rate
    if rate is None and (key := keys_of(spec.factory).get("learning_rate")):
        if key.default is REQUIRED:
            raise spec.entry.location.error(f"{spec.type} needs a `learning_rate`")
        rate = key.default
    groups = tuple(
        replace(group, lr=resolved(group.lr, group.entry.location_of("lr")))
        for group in spec.groups or ()
    )
    return replace(
        spec,
        learning_rate=resolved(rate, spec.entry.location_of("learning_rate")),
        loss_scale=spec.loss_scale or (DynamicScale() if in_float16 else 1.0),
        groups=groups or None,
    )


def build_rate(rate: LearningRate | None, steps_per_epoch: int) -> Any:
    if isinstance(rate, ScheduleSpec):
        return rate.with_defaults(steps_per_epoch=steps_per_epoch).build()
    return rate


def rates_after(rate: float | list[float] | nn.Schedule | None, updates: Array) -> Array:
    """Return the learning rate after each of these numbers of updates."""
    if isinstance(rate, nn.Schedule):
        with alone():  # one rank logs the rates
            return np.broadcast_to(rate.at(updates), updates.shape)
    if isinstance(rate, list):
        return np.array([rate[count] for count in updates])
    return np.full(updates.shape, np.nan if rate is None else rate)


def build_optimizer(
    spec: OptimizerSpec, parameters: list[Parameter], rate: Any, steps_per_epoch: int
) -> nn.Optimizer:
    arguments = {} if rate is None else {"learning_rate": rate}
    params = _grouped(spec.groups, parameters, steps_per_epoch) if spec.groups else parameters
    optimizer: nn.Optimizer = spec.build(params, **arguments)
    optimizer.source = str(spec.entry.location)
    return optimizer


def _grouped(
    groups: tuple[Group, ...], parameters: list[Parameter], steps_per_epoch: int
) -> list[Mapping[str, Any]]:
    """A parameter joins the first group that matches it. The rest train as without groups."""
    trained, built = parameters, []
    for group in groups:
        location = group.entry.location_of("params")
        taken = {each for pattern in group.params for each in matching(pattern, trained, location)}
        if not (members := [each for each in parameters if each in taken]):
            raise location.error("earlier groups take all of this group's parameters; put it first")
        parameters = [each for each in parameters if each not in taken]
        settings = {"lr": build_rate(group.lr, steps_per_epoch), "weight_decay": group.weight_decay}
        built.append({"params": members} | {k: v for k, v in settings.items() if v is not None})
    return [*built, *as_groups(parameters)]


def build_step(
    objective: nn.Cell,
    optimizer: nn.Optimizer,
    scale: float | DynamicScale,
    in_float16: bool,
    train: Train,
    after_update: nn.Cell | None,
) -> nn.TrainOneStepCell:
    options: dict[str, Any] = {
        "clip_norm": train.clip_norm,
        "micro_batches": train.micro_batches,
        "after_update": after_update,
    }
    if scale == 1 and not in_float16:
        return nn.TrainOneStepCell(objective, optimizer, **options)
    if isinstance(scale, DynamicScale):
        scaler = nn.DynamicLossScaleUpdateCell(scale.init, scale.factor, scale.window)
        return nn.TrainOneStepWithLossScaleCell(objective, optimizer, scaler, **options)
    return nn.TrainOneStepWithLossScaleCell(
        objective, optimizer, scale, skip_overflow=in_float16, **options
    )
