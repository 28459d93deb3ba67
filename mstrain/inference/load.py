"""A finished run's network, from its folder alone, and its metrics on any data."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import isclose
from pathlib import Path
from typing import Any

from mstrain.config import Config
from mstrain.config.keys import read_settings
from mstrain.config.located import Entry
from mstrain.config.merging import apply_override
from mstrain.data import Dataset, Source, Split
from mstrain.data.source import FileSource
from mstrain.errors import UsageError
from mstrain.interchange.weights import restore_weights
from mstrain.runs.data_info import DataInfo
from mstrain.runs.folder import MODEL, RunFolder, data_path
from mstrain.train.build.experiment import configured, evaluation_batch_size
from mstrain.train.build.objective import Objective, build_objective, wants_classes
from mstrain.train.evaluation import evaluate

_OF_THE_TRAINING_ONLY = ("extends", "device", "parallel")
_log = logging.getLogger(__name__)


class DataGone(UsageError):
    """The data that the run names is no longer there."""


@dataclass(frozen=True)
class FinishedRun:
    folder: RunFolder
    config: Config
    """With the overrides."""
    stored: Entry
    """The config as the folder has it."""
    data: DataInfo
    objective: Objective
    """In evaluation mode, with the model file's weights."""

    @property
    def batch_size(self) -> int:
        return evaluation_batch_size(self.config)

    def read(self, path: Path, labelled: bool = False) -> Split:
        """Other data, prepared just as the training's was."""
        source: Source = self.config.data.build()
        if not path.exists():
            raise UsageError(f"there is no {path}; check the path")
        reader = source.read_labelled if labelled else source.read
        try:
            split = reader(path, self.data.fitted)
        except KeyError as error:
            raise UsageError(
                f"the source {self.config.data.type} cannot prepare data for this run, which"
                f" keeps no {error}; use the type of data that it was trained on"
            ) from None
        for note in split.notes:
            _log.info(note)
        self._check_samples(split, str(path), columns=len(self.data.sample) if labelled else 1)
        return split

    def evaluation_data(self) -> Split:
        """The samples that the run held out, or all those that an override names."""
        source = self.config.data.build()
        if not isinstance(source, FileSource):
            return self._held_out(self._load(source))
        trained_on = self.stored_path("path")
        path = source.eval_path or source.path
        if source.path != trained_on and source.eval_path == self.stored_path("eval_path"):
            path = source.path
        if not path.exists() and path in (trained_on, self.stored_path("eval_path")):
            raise DataGone(f"the run's data is no longer in {path}; name other data with --data")
        if path == source.eval_path:
            return self.read(path, labelled=True)
        if path == trained_on:
            if not self._is_own(dataset := self._load(source)):
                raise UsageError(
                    f"{path} no longer gives the samples that the run was trained on, so which"
                    " were held out cannot be told; to evaluate on all of a file, use --data"
                )
            return self._held_out(dataset)
        if trained_on is not None and path.name == trained_on.name and not source.eval_path:
            try:
                if self._is_own(dataset := self._load(source)):
                    _log.info("%s is the run's own data: evaluating on its held-out part", path)
                    return self._held_out(dataset)
            except UsageError:
                pass  # other data need not be fit to train on
        _log.info("Evaluating on all of %s", path)
        return self.read(path, labelled=True)

    def stored_path(self, key: str) -> Path | None:
        return data_path(self.stored, key)

    def _load(self, source: Source) -> Dataset:
        with self.config.data.blamed(key="path"):
            return source.load_for(self.config.seed, wants_classes(self.config.loss))

    def _is_own(self, dataset: Dataset) -> bool:
        samples = {"train": len(dataset.train), "eval": len(dataset.eval or ())}
        found = json.loads(json.dumps(dataset.fitted))
        kept = {key: self.data.fitted.get(key) for key in found}
        return samples == self.folder.manifest()["samples"] and _alike(found, kept)

    def _held_out(self, dataset: Dataset) -> Split:
        if dataset.eval is None:
            raise UsageError("the run held out no data for evaluation; name some with --data")
        name, found = f"the {self.config.data.type} data", DataInfo.read(dataset.fitted)
        self._check_samples(dataset.eval, name, columns=len(self.data.sample))
        for key in "classes", "class_names", "full_scale", "label_scale":
            if not _alike(found.fitted[key], self.data.fitted[key]):
                raise UsageError(f"{name} differs from the training's in its `{key}`")
        return dataset.eval

    def _check_samples(self, split: Split, name: str, columns: int) -> None:
        found, wanted = (specs(1)[:columns] for specs in (split.specs, self.data.specs))
        if found != wanted:
            words = [
                " and ".join(f"{dtype} {shape[1:]}" for shape, dtype in specs)
                for specs in (found, wanted)
            ]
            raise UsageError(f"a sample of {name} is {words[0]}, but the training's is {words[1]}")


@contextmanager
def opened(
    path: Path, overrides: Sequence[str] = (), allow_plugins: bool = False
) -> Iterator[FinishedRun]:
    """The run, on one device and in its own mode for as long as the block lasts.

    The folder may be anybody's: no code that it names runs without `allow_plugins`, and
    `train.init_from` is not read.
    """
    folder = RunFolder(path)
    data = folder.description()
    if not (path / MODEL).is_file():
        raise UsageError(f"{path} has no {MODEL}; finish the run with --resume")
    stored = folder.config()
    config = _settings(stored, overrides, allow_plugins)
    with configured(config):
        objective = build_objective(config, data).objective
        restore_weights(objective, path / MODEL)
        yield FinishedRun(folder, config, stored, data, objective.set_train(False))


def _settings(stored: Entry, overrides: Sequence[str], allow_plugins: bool) -> Config:
    assert isinstance(stored.value, dict)
    kept = {key: each for key, each in stored.value.items() if key not in _OF_THE_TRAINING_ONLY}
    entry = replace(stored, value=kept)
    for override in overrides:
        entry = apply_override(entry, override)
        if override.lower().startswith(("optimizer", "train", "parallel", "data.augment")):
            _log.info("%s has no effect on a finished run", override)
    plugins = entry.get("plugins")
    theirs = [
        str(item.plain())
        for item in (plugins.items() if plugins else ())
        if item.location.source == stored.location.source
    ]
    if theirs and not allow_plugins:
        raise UsageError(
            f"this run needs the plugin {' and '.join(theirs)}, which can run any code."
            " If you trust it, add --allow-plugins"
        )
    config = read_settings(Config, entry, "the config")
    if (device := stored.get("device")) and device.text != "cpu" and not entry.get("device"):
        _log.info("Computing on the CPU; for the training's device, add device=%s", device.text)
    return config


def evaluate_run(
    path: Path, overrides: Sequence[str], data: Path | None = None, allow_plugins: bool = False
) -> dict[str, Any]:
    """`eval`, as in the summary. `recorded` says that it is the summary's, as the data is gone."""
    with opened(path, overrides, allow_plugins) as run:
        try:
            split = run.evaluation_data() if data is None else run.read(data, labelled=True)
        except DataGone as error:
            if overrides or "eval" not in (summary := run.folder.summary() or {}):
                raise
            _log.info("These metrics are from the end of the run, as %s", error)
            return {"eval": summary["eval"], "recorded": True}
        return {"eval": evaluate(run.objective, split, run.batch_size), "recorded": False}


def _alike(first: Any, second: Any) -> bool:
    """Equal, but for the last digits, in which another machine's sums may differ."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_alike(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_alike, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return isclose(first, second, rel_tol=1e-9, abs_tol=1e-12)
    return bool(first == second)
