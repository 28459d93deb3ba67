"""Putting runs and trials in order."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

_STATUSES = "complete", "pruned"


def brief(value: Any) -> str:
    """A config's value, as short as still tells it from its neighbours."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def what_eval_chose(summary: Mapping[str, Any]) -> str:
    """In words, what was chosen by the samples that `eval` is measured on."""
    choices = ["the epoch"] if summary.get("eval_chose_epoch") else []
    if chosen := summary.get("chosen"):
        choices.append(f"this run among {chosen['trials']:,} trials")
    return " and ".join(choices)


def ranked_trials(search: dict[str, Any]) -> list[dict[str, Any]]:
    """Complete trials come first, since a pruned one's score is from an earlier epoch."""
    sign = -1 if search["higher_is_better"] else 1

    def place(trial: dict[str, Any]) -> tuple[int, float]:
        if trial["status"] not in _STATUSES or trial["metric"] is None:
            return len(_STATUSES), 0
        return _STATUSES.index(trial["status"]), sign * trial["metric"]

    return sorted(search["trials"], key=place)
