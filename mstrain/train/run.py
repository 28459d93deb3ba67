"""One whole run: from a config to a finished run folder, alone or as one of several ranks."""

import gc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from importlib.metadata import version
from os import PathLike
from os.path import expanduser
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from mstrain.config import Config, validated
from mstrain.distributed import World, is_rank
from mstrain.errors import UsageError
from mstrain.runs.checkpoints import checkpoint_paths
from mstrain.runs.folder import FORMAT, MANIFEST, RunFolder
from mstrain.runs.metrics_log import MetricsLog, NoLog
from mstrain.runs.tensorboard import mirroring, require_tensorboard
from mstrain.runs.writer import NoWriter, RunWriter, check_free, holding, new_folder
from mstrain.runtime import context
from mstrain.train import resume as resuming
from mstrain.train.build.dry_run import check_step
from mstrain.train.build.experiment import Experiment, assemble, configured, load_data
from mstrain.train.build.memory_check import fitting_memory
from mstrain.train.callbacks import Callback, Relay
from mstrain.train.interrupts import deferred_interrupts
from mstrain.train.loop import Loop
from mstrain.train.parallel import divided, merged_on_ranks, needs_launch, on_new_ranks, ranks_of
from mstrain.train.progress import Progress
from mstrain.train.state import Arrays

Summary = dict[str, Any]


class _Destination(NamedTuple):
    path: Path | None
    name: str
    """For a new folder, if there is no path."""
    resume: bool

    def holds_run(self) -> bool:
        """Whether there is a run to resume. Raises if the folder is taken otherwise."""
        if self.path is None:
            return False
        if self.resume and (self.path / MANIFEST).exists():
            return True
        check_free(self.path)
        return False

    def folder(self) -> Path:
        return self.path or new_folder(self.name)


def run(
    config: str | PathLike[str] | Mapping[str, Any],
    *overrides: str,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    callback: Callback | None = None,
) -> Summary:
    """Train as `mstrain run` does, and return what it writes to `summary.json`.

    `config` is a file or a mapping, and each override is `"key=value"`. With `resume`, the run in
    `out` goes on if there is one. Ctrl-C and SIGTERM save a checkpoint and then raise
    KeyboardInterrupt. The caller's mode, device and random state are the same afterwards.

    A config with `parallel` starts its ranks, unless this process is one of them already.
    """
    entry, callback = merged_on_ranks(config, overrides), callback or Callback()
    if is_rank() and not entry.get("parallel"):
        callback.noted(
            "The config has no `parallel`, so each process that was started trains alone"
        )
    if resume and out is None:
        raise UsageError("to resume a run, name its folder with --out")
    settings = validated(entry)
    if settings.train.tensorboard:
        require_tensorboard(settings.train.entry.location_of("tensorboard"))
    name = "run" if isinstance(config, Mapping) else Path(config).stem
    destination = _Destination(None if out is None else Path(expanduser(out)), name, resume)
    if needs_launch(settings):
        return _launch(settings, destination, callback)
    return _Run(settings, callback).into(destination)


def _launch(settings: Config, destination: _Destination, callback: Callback) -> Summary:
    """Mistakes show here, and downloads happen here, before any rank is started."""
    assert settings.parallel is not None
    is_saved = destination.holds_run() and checkpoint_paths(RunFolder(destination.folder()))
    with context.planning_only(), configured(settings):
        checked = [assemble(settings, load_data(settings), initialize=not is_saved)]
        check_step(checked[0])

    def hear(event: str, *details: Any) -> None:
        if event == "started":
            callback.started(checked.pop())
            gc.collect()  # this process needs its copy of the data and the weights no longer
        else:
            getattr(callback, event)(*details)

    work = partial(_as_new_rank, destination)
    return on_new_ranks(settings, work, hear, settings.parallel.device_num)


def _as_new_rank(destination: _Destination, settings: Config, tell: Callable[..., None]) -> Summary:
    return _Run(settings, Relay(tell)).into(destination)


class _Run:
    """Every rank goes through this. Rank 0 alone reads and writes the folder, and is watched."""

    def __init__(self, settings: Config, callback: Callback) -> None:
        self._settings = settings
        self._ranks: World = ranks_of(settings)
        self._is_first = self._ranks.rank == 0
        self._callback = callback if self._is_first else Relay(lambda *_: None)

    def into(self, destination: _Destination) -> Summary:
        settings, ranks = self._settings, self._ranks
        # Before the data is read, which may take long.
        if ranks.decide(destination.holds_run, "looks for a run"):
            with self._holding(destination.folder()) as folder, configured(settings):
                return self._resume(folder)
        with configured(settings):
            experiment, tally = assemble(settings, load_data(settings)), Progress()
            self._prepare(experiment, tally)  # a mistake that tracing finds leaves no folder behind
            with self._holding(ranks.decide(destination.folder, "makes a folder")) as folder:
                # Another run may have come and gone.
                ranks.decide(partial(check_free, folder.path), "checks the folder")
                folder.write_json(MANIFEST, _manifest(experiment))
                return self._train(experiment, folder, tally, {})

    def _holding(self, path: Path) -> AbstractContextManager[RunWriter]:
        return holding(path) if self._is_first else nullcontext(NoWriter(path))

    def _resume(self, folder: RunWriter) -> Summary:
        settings, decide, noted = self._settings, self._ranks.decide, self._callback.noted
        first_length, is_saved = decide(
            lambda: (folder.manifest()["steps"], bool(checkpoint_paths(folder))), "reads a run"
        )
        experiment = assemble(settings, load_data(settings), first_length, initialize=not is_saved)
        manifest = _manifest(experiment)
        decide(partial(resuming.check_same_run, folder, experiment, manifest), "checks the run")
        checkpoint = resuming.restore_newest(folder, experiment, noted, self._ranks)
        final_summary = partial(resuming.final_summary, folder, experiment, checkpoint)
        if summary := decide(final_summary, "looks for a summary"):
            noted(f"The run in {folder.path} has finished already")
            return summary
        for note in resuming.notes(folder, experiment, checkpoint):
            noted(note)
        tally, best = (checkpoint.tally, checkpoint.best) if checkpoint else (Progress(), {})
        self._prepare(experiment, tally)
        return self._train(experiment, folder, tally, best)

    def _prepare(self, experiment: Experiment, tally: Progress) -> None:
        for note in experiment.notes:
            self._callback.noted(note)
        with fitting_memory(experiment):
            self._callback.started(experiment)
            if experiment.config.mode == "graph":
                started = perf_counter()
                epoch, start = divmod(tally.step, experiment.steps_per_epoch)
                with divided(experiment.config):
                    experiment.step.compile(*next(experiment.own_batches(epoch + 1, start)))
                tally.seconds += perf_counter() - started

    def _train(
        self, experiment: Experiment, folder: RunWriter, tally: Progress, best: Arrays
    ) -> Summary:
        with ExitStack() as stack:
            interrupts = stack.enter_context(deferred_interrupts())
            log = self._open_log(experiment, folder, tally, stack) if self._is_first else NoLog()
            stack.enter_context(divided(experiment.config))
            loop = Loop(experiment, folder, log, self._callback, interrupts, tally, best)
            return loop.run()

    def _open_log(
        self, experiment: Experiment, folder: RunWriter, tally: Progress, stack: ExitStack
    ) -> MetricsLog:
        log = MetricsLog(folder.metrics_file, experiment.log_every, experiment.rates_after)
        folder.discard_partial_files()
        folder.write_config(experiment.config.written())
        log.rewind(tally.metrics_rows)
        if missing := tally.metrics_rows - log.rows:
            self._callback.noted(
                f"The metrics in {folder.path} have lost {missing:,} of their rows"
            )
        if experiment.config.train.tensorboard:
            log.mirror = stack.enter_context(mirroring(folder))
        return log


def _manifest(experiment: Experiment) -> dict[str, Any]:
    """With the config, enough to build the network again when the data is gone."""
    dataset = experiment.dataset
    return {
        "format": FORMAT,
        "version": version("mstrain"),
        "steps": experiment.steps,
        "samples": {"train": len(dataset.train), "eval": len(dataset.eval or ())},
        "data": dataset.fitted,
    }
