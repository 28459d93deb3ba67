"""Small steps as a run takes them on the CPU: many in one native call.

That call repeats the program of a single step, so it has to give the very same numbers.
"""

import numpy as np

from mstrain.core.dtypes import Array, float64
from mstrain.parity.checks.drift import FreeRun, batches_of
from mstrain.parity.checks.tensors import Judge, Reading, Site
from mstrain.parity.sides import LOSS_SITE, Side, State
from mstrain.parity.verdict import Divergence
from mstrain.train.steps import take_steps

SIDES = "in one call", "step by step"


def check_grouped(side: Side, start: State, singly: FreeRun, judge: Judge) -> Divergence | None:
    """The first loss that differs from that of the single steps, or else the first variable."""
    config, steps = side.config, len(singly.losses)
    if config.mode != "graph" or config.device != "cpu" or config.parallel:
        return None
    with side.active():
        side.restore(start)
        losses = take_steps(side.experiment.step, batches_of(side, steps)).losses
        state = side.state()

    def divergence(step: int, site: Site, *values: Array) -> Divergence:
        check = judge.check(site, *(Reading(np.asarray(each), None) for each in values))
        check.scope = "whole step"
        return Divergence(step, check, SIDES)

    for step, pair in enumerate(zip(losses, np.array(singly.losses), strict=True), 1):
        if not np.array_equal(*pair, equal_nan=True):
            return divergence(step, LOSS_SITE, *pair)
    for site, values in state.items():
        if values.tobytes() != singly.state[site].tobytes():
            changes = (each[site].astype(float64) - start[site] for each in (state, singly.state))
            return divergence(steps, site, *changes)
    return None
