"""Reading a run of format 1 as one of format 2. No other module knows of format 1.

A checkpoint is laid out alike in both, so only `run.json` and `config.yaml` change.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from mstrain.config.keys import plain
from mstrain.config.located import Entry
from mstrain.config.network import long_form

_MARKS = ["", "?", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"]
_TABLE = {
    "missing": _MARKS,
    "label_missing": _MARKS,
    "identifiers": [],
    "constant": [],
    "sentinels": {},
    "texts": {},
    "date_formats": {},
}
"""How format 1 read every table. Each column's type is in the manifest."""


def migrated(manifest: dict[str, Any], config: Entry) -> dict[str, Any]:
    """Return the manifest with all that format 1 left unsaid written down."""
    data = manifest["data"]
    data = _TABLE | data if "label_is_text" in data else data
    choices = {"choices": len(data["vocabulary"])} if "vocabulary" in data else {}
    first = data["input"] | choices
    return manifest | {
        "format": 2,
        "task": _task(data, config.plain()),
        "fingerprint": None,
        "tracks_containers": False,
        "class_weights": None,
        "drops_remainder": False,
        "data": data
        | {"inputs": {"input": first}, "input": first, "split": "random", "finds_parts": False},
    }


def _task(data: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    loss = config.get("loss")
    if not isinstance(loss, dict) or "label" not in data:
        return {"type": "custom"}
    if "vocabulary" in data:
        return {"type": "language_model"}
    if data["classes"] is not None:
        image, label = data["input"]["shape"], data["label"]["shape"]
        are_masks = len(image) == 3 and label == image[1:]
        return {"type": "segmentation" if are_masks else "classification"}
    rule = config.get("train", {}).get("early_stop") or {}
    if loss.get("type") == "BCEWithLogitsLoss" and rule.get("metric", "loss") == "loss":
        return {"type": "multilabel"}
    return {"type": "regression", "pooled": True}


def without_base_defaults(stored: Entry, now: Any, defaults: dict[str, dict[str, Any]]) -> Entry:
    """0.1.0 wrote down a base class's default even where a plugin's subclass gave another value."""
    if isinstance(stored.value, list) and isinstance(now, list):
        items = zip(stored.value, chain(now, repeat(None)), strict=False)
        return replace(stored, value=[without_base_defaults(*each, defaults) for each in items])
    now = long_form(now)
    if not (isinstance(stored.value, dict) and isinstance(now, dict)):
        return stored
    declared = defaults.get(now.get("type", ""), {})
    kept = {
        spelling: without_base_defaults(item, now.get(item.key), defaults)
        for spelling, item in stored.value.items()
        if item.key in now or item.plain() != plain(declared.get(item.key))
    }
    return replace(stored, value=kept)
