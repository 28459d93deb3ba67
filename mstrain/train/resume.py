"""Taking a run up again, once it is sure to be the same run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, repeat, zip_longest
from math import isclose
from typing import Any, NamedTuple

import numpy as np

from mstrain.config import load, validated
from mstrain.config.keys import plain
from mstrain.config.located import Entry
from mstrain.config.merging import apply_override
from mstrain.config.optimization import ScheduleSpec
from mstrain.config.signatures import declared_defaults
from mstrain.distributed import World
from mstrain.errors import UsageError
from mstrain.runs.checkpoints import Checkpoint, checkpoint_paths, newest_checkpoint
from mstrain.runs.folder import CONFIG, MODEL, RunFolder
from mstrain.runs.writer import RunWriter
from mstrain.train import state
from mstrain.train.build.experiment import Experiment, run_length
from mstrain.train.parallel import components_of

MOST_SHOWN, LONGEST_SHOWN = 5, 200


class _Change(NamedTuple):
    path: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"`{self.path}` was {_shown(self.before)} and is now {_shown(self.after)}"

    def is_allowed(self) -> bool:
        """Whether it is about the run's length, or about where and how the step is computed."""
        first, *rest = self.path.split(".")
        if first in ("network", "loss"):
            return "shard" in rest
        is_length = self.path in ("train.epochs", "train.steps")
        return is_length or first in ("mode", "device", "tf32", "deterministic", "parallel")

    def is_rounding(self) -> bool:
        """Another machine may compute a mean of the same data a little differently."""
        are_floats = isinstance(self.before, float) and isinstance(self.after, float)
        return are_floats and isclose(self.before, self.after, rel_tol=1e-7, abs_tol=1e-12)


def check_same_run(folder: RunFolder, experiment: Experiment, manifest: dict[str, Any]) -> None:
    """Refuse an experiment, with this manifest, that does not continue the run in the folder."""
    if (folder.path / CONFIG).exists() or checkpoint_paths(folder):  # else it had hardly begun
        _check_config(folder, experiment)
    stored, found = folder.manifest(), json.loads(json.dumps(manifest))
    for part in "samples", "data":
        before = stored[part]
        after = {key: found[part].get(key) for key in before}  # a later release may know more
        if changes := [each for each in _changes(before, after, part) if not each.is_rounding()]:
            raise UsageError(f"cannot resume {folder.path} on other data: {_listed(changes)}")


def restore_newest(
    folder: RunWriter, experiment: Experiment, note: Callable[[str], None], ranks: World
) -> Checkpoint | None:
    """Give the experiment the state of the newest whole checkpoint, if there is one."""
    if checkpoint := ranks.decide(lambda: newest_checkpoint(folder, note), "reads a checkpoint"):
        try:
            state.restore(experiment, checkpoint.state)
        except UsageError as error:
            raise UsageError(f"cannot resume {folder.path} from its checkpoint: {error}") from None
        checkpoint.state.clear()  # or the run would hold all its state twice
    return checkpoint


def final_summary(
    folder: RunFolder, experiment: Experiment, checkpoint: Checkpoint | None
) -> dict[str, Any] | None:
    """The run's summary, if nothing is left to do."""
    if (summary := folder.summary()) is None or not (folder.path / MODEL).exists():
        return None
    is_final = summary.get("steps") == experiment.steps or summary.get("stopped_early")
    if checkpoint is None and not is_final:
        raise UsageError(
            f"cannot extend {folder.path}: its checkpoints are gone;"
            " to start a new run from its weights, set `train.init_from`"
        )
    if is_final and (checkpoint is None or checkpoint.tally.step == summary.get("steps")):
        return summary | {"run_dir": str(folder.path.absolute())}
    return None


def notes(folder: RunFolder, experiment: Experiment, checkpoint: Checkpoint | None) -> list[str]:
    if checkpoint is None:
        return [f"The run in {folder.path} has no checkpoint yet, and starts again"]
    found = [f"Resuming {folder.path} after step {checkpoint.tally.step:,}"]
    rate = experiment.config.optimizer.learning_rate
    end = rate.arguments.get("total_steps") if isinstance(rate, ScheduleSpec) else None
    if end is not None and end < experiment.steps:
        last = experiment.rates_after(np.array([experiment.steps - 1]))[0]
        found.append(
            f"The schedule keeps its `total_steps` of {end:,}, so the last step's learning rate"
            f" is {last:.3g}"
        )
    return found


def _check_config(folder: RunFolder, experiment: Experiment) -> None:
    stored, now = folder.config(), load(experiment.config.written())
    # The folder may be anybody's, so the plugins that it names are compared and never run.
    plugins = stored.get("plugins")
    theirs = [item.plain() for item in plugins.items()] if plugins else []
    changes = list(_changes(theirs, list(now.plugins), "plugins"))
    if not changes:
        defaults = {spec.type: declared_defaults(spec.factory) for spec in components_of(now)}
        stored = _without_base_defaults(stored, now.written(), defaults)
        # Both are read alike, so that a default which a later release adds is no difference.
        earlier = replace(validated(apply_override(stored, "plugins=null")), plugins=now.plugins)
        changes = [x for x in _changes(earlier.written(), now.written()) if not x.is_allowed()]
    if changes:
        raise UsageError(
            f"cannot resume {folder.path} with another config: {_listed(changes)}. Only more"
            " epochs or steps, the mode, the device and the sharding may change; to start a new"
            " run from its weights, set `train.init_from`"
        )
    if experiment.steps < (steps := run_length(earlier.train, experiment.steps_per_epoch)):
        key = "steps" if experiment.config.train.steps else "epochs"
        raise UsageError(
            f"cannot resume {folder.path} with fewer steps: it has {steps:,}, and `train.{key}`"
            f" now gives {experiment.steps:,}"
        )


def _without_base_defaults(stored: Entry, now: Any, defaults: dict[str, dict[str, Any]]) -> Entry:
    """0.1.0 wrote down a base class's default even where a plugin's subclass gave another value."""
    if isinstance(stored.value, list) and isinstance(now, list):
        items = zip(stored.value, chain(now, repeat(None)), strict=False)
        return replace(stored, value=[_without_base_defaults(*each, defaults) for each in items])
    now = _long_form(now)
    if not (isinstance(stored.value, dict) and isinstance(now, dict)):
        return stored
    declared = defaults.get(now.get("type", ""), {})
    kept = {
        spelling: _without_base_defaults(item, now.get(item.key), defaults)
        for spelling, item in stored.value.items()
        if item.key in now or item.plain() != plain(declared.get(item.key))
    }
    return replace(stored, value=kept)


def _changes(before: Any, after: Any, path: str = "") -> Iterator[_Change]:
    if path.startswith("network") and isinstance(before, dict) != isinstance(after, dict):
        before, after = _long_form(before), _long_form(after)
    pairs: list[tuple[Any, Any, Any]] = []
    if isinstance(before, dict) and isinstance(after, dict):
        keys = ["type"] if before.get("type") != after.get("type") else {**before, **after}
        pairs = [(key, before.get(key), after.get(key)) for key in keys]
    elif isinstance(before, list) and isinstance(after, list):
        pairs = [(place, *pair) for place, pair in enumerate(zip_longest(before, after))]
    elif before != after:
        yield _Change(path, before, after)
    for key, old, new in pairs:
        yield from _changes(old, new, f"{path}.{key}" if path else key)


def _long_form(cell: Any) -> Any:
    if isinstance(cell, list):
        return {"type": "Sequential", "layers": cell}
    return {"type": cell} if isinstance(cell, str) else cell


def _shown(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_SHOWN else f"{text[:LONGEST_SHOWN]}..."


def _listed(changes: list[_Change]) -> str:
    more = [f"and {len(changes) - MOST_SHOWN:,} more"] if len(changes) > MOST_SHOWN else []
    return "; ".join([*map(str, changes[:MOST_SHOWN]), *more])
