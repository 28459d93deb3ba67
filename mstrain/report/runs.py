"""What a report shows of each run. The folders may be anybody's, so no value is trusted."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any, TypeAlias

from mstrain.config.located import Entry
from mstrain.config.merging import item_names
from mstrain.errors import UsageError
from mstrain.runs.folder import CONFUSION, METRICS, RunFolder
from mstrain.tasks.metrics.counts import Confusion

Points: TypeAlias = list[tuple[float, float]]

STEP_CURVES = ("loss", "learning_rate", "loss_scale")


@dataclass(frozen=True)
class ReportedRun:
    name: str
    summary: dict[str, Any] | None
    settings: dict[str, str]
    """The config's values by dotted path."""
    curves: dict[str, Points]
    class_names: tuple[str, ...]
    confusion: Counter[tuple[int, int]] | str | None
    """The confusion counts or, as text, the reason why a run with classes has none."""


def read_runs(paths: Sequence[Path]) -> list[ReportedRun]:
    folders = list({path.resolve(): path for path in paths}.items())
    uses = Counter(resolved.name for resolved, _ in folders)
    return [
        _read(RunFolder(path), resolved.name if uses[resolved.name] == 1 else str(path))
        for resolved, path in folders
    ]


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


def _read(folder: RunFolder, name: str) -> ReportedRun:
    data, summary = folder.manifest()["data"], folder.summary()
    has_classes = data["classes"] and number_at(summary, "eval.accuracy") is not None
    return ReportedRun(
        name=name,
        summary=summary,
        settings=dict(_flattened(folder.config(), "")),
        curves=_curves(folder),
        class_names=tuple(map(str, data["class_names"] or ())),
        confusion=_confusion(folder) if has_classes else None,
    )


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


def _flattened(entry: Entry, path: str) -> Iterator[tuple[str, str]]:
    """Yield each value with its dotted path, spelt as in an override."""
    children: list[tuple[str, Entry]] = []
    if isinstance(entry.value, dict):
        children = list(entry.value.items())
    elif isinstance(entry.value, list) and any(isinstance(x.value, dict) for x in entry.value):
        cells = (item.expanded("type") for item in entry.value)
        children = list(zip(item_names(entry), cells, strict=True))
    else:
        value = entry.plain()
        yield path, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    for key, child in children:
        yield from _flattened(child, f"{path}.{key}" if path else key)
