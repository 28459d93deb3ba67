"""What a report shows of each run. The folders may be anybody's, so no value is trusted."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Any, TypeAlias

from pydantic import ValidationError

from mstrain.config.located import Entry
from mstrain.config.merging import item_names
from mstrain.errors import UsageError
from mstrain.runs.folder import CONFUSION, METRICS, PLOTS, RunFolder
from mstrain.runs.schema import Plots
from mstrain.tasks.metrics.counts import Confusion

Points: TypeAlias = list[tuple[float, float]]

STEP_CURVES = ("loss", "learning_rate", "loss_scale")


@dataclass(frozen=True)
class ReportedRun:
    name: str
    folder: RunFolder
    manifest: dict[str, Any]
    summary: dict[str, Any] | None
    settings: dict[str, Any]
    """The config's values by dotted path."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.manifest["data"]["class_names"] or ()))

    @cached_property
    def curves(self) -> dict[str, Points]:
        return _curves(self.folder)

    @cached_property
    def confusion(self) -> Counter[tuple[int, int]] | str | None:
        """A string says why a run with classes has none."""
        has_classes = self.manifest["data"]["classes"]
        is_scored = number_at(self.summary, "eval.accuracy") is not None
        return _confusion(self.folder) if has_classes and is_scored else None

    @cached_property
    def plots(self) -> Plots:
        """Empty for a run that stored none, as in format 1, or whose file is damaged."""
        try:
            return Plots.model_validate(self.folder.read_json(PLOTS))
        except (OSError, UsageError, ValidationError):
            return Plots()


def read_run(folder: RunFolder, name: str) -> ReportedRun:
    manifest, summary = folder.manifest(), folder.summary()
    return ReportedRun(name, folder, manifest, summary, dict(_flattened(folder.config(), "")))


def number_at(row: Any, path: str) -> float | None:
    """Return the finite number at a dotted path, if there is one."""
    for key in path.split("."):
        row = row.get(key) if isinstance(row, dict) else None
    is_number = type(row) in (int, float) and abs(row) < 1e300 and isfinite(row)
    return row if is_number else None


def score_paths(row: Any) -> list[str]:
    """List the dotted paths of the metrics in a summary or an epoch's row, with the loss last."""
    scores = row.get("eval") if isinstance(row, dict) else None
    names = [name for name in scores if name != "samples"] if isinstance(scores, dict) else []
    return [f"eval.{name}" for name in sorted(names, key="loss".__eq__)]


def _curves(folder: RunFolder) -> dict[str, Points]:
    curves: dict[str, Points] = defaultdict(list)
    for row in folder.metrics() if (folder.path / METRICS).is_file() else ():
        of_epoch = isinstance(row, dict) and "train" in row
        if (x := number_at(row, "epoch" if of_epoch else "step")) is not None:
            for path in ["train.loss", *score_paths(row)] if of_epoch else STEP_CURVES:
                if (y := number_at(row, path)) is not None:
                    curves[path].append((x, y))
    return dict(curves)


def _confusion(folder: RunFolder) -> Counter[tuple[int, int]] | str:
    if not (folder.path / CONFUSION).is_file():
        return f"the folder has no {CONFUSION}"
    try:
        return Confusion.read(folder.read_json(CONFUSION))
    except (LookupError, OverflowError, TypeError, UsageError, ValueError):
        return f"{CONFUSION} is damaged"


def _flattened(entry: Entry, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted path, spelt as in an override."""
    children: list[tuple[str, Entry]] = []
    if isinstance(entry.value, dict):
        children = list(entry.value.items())
    elif isinstance(entry.value, list) and any(isinstance(x.value, dict) for x in entry.value):
        cells = (item.expanded("type") for item in entry.value)
        children = list(zip(item_names(entry), cells, strict=True))
    else:
        yield path, entry.plain()
    for key, child in children:
        yield from _flattened(child, f"{path}.{key}" if path else key)
