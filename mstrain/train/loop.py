"""The training loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from mstrain.config.settings import EarlyStop
from mstrain.data.batches import Batch
from mstrain.runs.checkpoints import Checkpoint, write_checkpoint
from mstrain.runs.folder import BEST, CONFUSION, MODEL, SUMMARY
from mstrain.runs.metrics_log import MetricsLog
from mstrain.runs.writer import RunWriter, resume_options
from mstrain.train import state
from mstrain.train.build.experiment import Experiment, evaluation_batch_size
from mstrain.train.callbacks import Callback, Status
from mstrain.train.confusion import Confusion
from mstrain.train.evaluation import evaluate
from mstrain.train.interrupts import Interrupts
from mstrain.train.parallel import ranks_of
from mstrain.train.progress import Diverged, Progress, Record
from mstrain.train.steps import next_group_size, take_steps

CHECKPOINT_SECONDS = 180.0
REPORT_SECONDS = 0.1


class _Stop(Exception):
    """Leaves the work at a point where the state is whole."""


class Loop:
    """Takes a run from where `tally` stands to its end.

    All ranks take it together. They see the same losses, and agree on what clocks and signals say.
    """

    def __init__(
        self,
        experiment: Experiment,
        folder: RunWriter,
        log: MetricsLog,
        callback: Callback,
        interrupts: Interrupts,
        tally: Progress,
        best: state.Arrays,
    ) -> None:
        self._experiment, self._folder, self._log = experiment, folder, log
        self._callback, self._interrupts = callback, interrupts
        self._train, self._ranks = experiment.config.train, ranks_of(experiment.config)
        self._tally, self._best, self._best_is_written = tally, best, False
        self._confusion: Confusion | None = None  # of the weights that the model file will have
        self._group_size = 1
        now = perf_counter()
        self._started = now - tally.seconds
        self._next_report, self._next_checkpoint = now, now + CHECKPOINT_SECONDS

    def run(self) -> dict[str, Any]:
        """Train, and write the model and the summary, which it returns."""
        try:
            while not self._finished():
                self._train_epoch()
                self._close_epoch()
        except _Stop:
            self._save()
            self._callback.noted(
                f"Saved step {self._tally.step:,}. To go on, give the same command"
                f" with {resume_options(self._folder.path)}"
            )
            self._ranks.meet("stops")  # a rank that ended sooner would cut the writing short
            raise KeyboardInterrupt from None
        except Diverged:
            self._write_best()
            self._log.flush()
            self._ranks.meet("has diverged")
            raise
        finally:
            self._log.flush()
        return self._ranks.broadcast(self._conclude(), "concludes")

    def _finished(self) -> bool:
        last = self._tally.last
        ended = last is not None and last["step"] == self._experiment.steps
        return ended or self._tally.out_of_patience(self._train.early_stop)

    def _train_epoch(self) -> None:
        tally, per_epoch = self._tally, self._experiment.steps_per_epoch
        end = min(tally.epoch * per_epoch, self._experiment.steps)
        every = self._train.checkpoint_every or end
        start = tally.step - (tally.epoch - 1) * per_epoch
        batches = self._experiment.own_batches(tally.epoch, start)
        while tally.step < end:
            size = min(self._group_size, end - tally.step, every - tally.step % every)
            self._take_group(batches, size)
            if tally.step < end:
                self._between_groups()

    def _take_group(self, batches: Iterator[Batch], size: int) -> None:
        tally, experiment = self._tally, self._experiment
        started = perf_counter()
        results = take_steps(experiment.step, islice(batches, size))
        now = perf_counter()
        tally.stepping_seconds += now - started
        fitting = next_group_size(self._group_size, size, now - started)
        self._group_size = self._ranks.broadcast(fitting, "ends a group of steps")
        first, updates = tally.step + 1, tally.step - tally.skipped_steps
        try:
            tally.count(results, experiment.skips_overflows)
        finally:
            self._log.add_steps(results, range(first, tally.step + 1), tally.epoch, updates)
        if now >= self._next_report:
            self._log.flush()
            updates += int((~results.overflows[:-1]).sum())
            rate = float(experiment.rates_after(np.array([updates]))[0])
            loss, seconds = float(results.losses[-1]), tally.stepping_seconds
            self._callback.progressed(
                Status(tally.step, tally.epoch, loss, rate, tally.samples, seconds)
            )
            self._next_report = now + REPORT_SECONDS

    def _between_groups(self) -> None:
        self._stop_if_interrupted()
        every = self._train.checkpoint_every
        is_due = self._ranks.broadcast(perf_counter() >= self._next_checkpoint, "reads the clock")
        if is_due or (every and self._tally.step % every == 0):
            self._save()

    def _stop_if_interrupted(self) -> None:
        if any(self._ranks.all_gather(self._interrupts.pending, "looks for signals")):
            raise _Stop

    def _close_epoch(self) -> None:
        tally, experiment = self._tally, self._experiment
        rule = self._train.early_stop or EarlyStop(patience=1)
        record, improved = self._evaluated(rule)
        if tally.step == experiment.steps and not self._train.early_stop:
            _check_evaluation(record)
        cut_short = tally.step < tally.epoch * experiment.steps_per_epoch
        if cut_short:
            self._save()  # with the epoch still open, for a longer run to complete it
        if improved is not None:
            self._best, self._best_is_written = improved, False
        record["seconds"] = self._seconds()
        tally.close_epoch(record, rule)
        self._log.add_epoch(record)
        self._callback.finished_epoch(record)
        if not self._finished():
            self._between_groups()
        elif not cut_short:
            self._save()

    def _evaluated(self, rule: EarlyStop) -> tuple[Record, state.Arrays | None]:
        """The epoch's row, and the model if it is the best so far."""
        experiment, record = self._experiment, self._tally.open_record()
        if (split := experiment.dataset.eval) is None:
            return record, None
        size, stop = evaluation_batch_size(experiment.config), self._stop_if_interrupted
        stops_early = self._train.early_stop is not None
        may_be_final = stops_early or self._tally.step == experiment.steps
        confusion = Confusion(Counter()) if may_be_final else None
        with self._published():
            record["eval"] = evaluate(experiment.objective, split, size, stop, confusion)
            is_best = self._tally.gain(record, rule.metric) > 0
            if is_best or not stops_early:
                self._confusion = confusion
            return record, state.model_of(experiment) if is_best else None

    def _confusion_of(self, model: state.Arrays) -> Confusion:
        """Of the final weights. They are evaluated again if that was before the run resumed."""
        if self._confusion is None:
            experiment, self._confusion = self._experiment, Confusion(Counter())
            for name, variable in experiment.objective.parameters_dict().items():
                variable.set_data(model[name])
            split, size = experiment.dataset.eval, evaluation_batch_size(experiment.config)
            assert split is not None
            evaluate(experiment.objective, split, size, confusion=self._confusion)
        return self._confusion

    def _published(self) -> AbstractContextManager[None]:
        """A block within which the network has the weights that users get."""
        average = self._experiment.average
        return nullcontext() if average is None else average.applied()

    def _save(self) -> None:
        tally, arrays = self._tally, state.capture(self._experiment)
        # No loss has shown yet what the last update did.
        if name := state.first_not_finite(self._experiment, arrays):
            raise Diverged.shown_by(f"`{name}` is not finite after step {tally.step}")
        self._log.sync()
        self._write_best()
        tally.metrics_rows, tally.seconds = self._log.rows, self._seconds()
        if self._ranks.rank == 0:
            write_checkpoint(self._folder, Checkpoint(tally, arrays, self._best))
        self._next_checkpoint = perf_counter() + CHECKPOINT_SECONDS

    def _write_best(self) -> None:
        best = self._tally.best
        if best is not None and best["eval"]["loss"] is not None and not self._best_is_written:
            self._folder.write_arrays(BEST, self._best)
            self._best_is_written = True

    def _seconds(self) -> float:
        return round(perf_counter() - self._started, 6)

    def _conclude(self) -> dict[str, Any]:
        tally, stops_early = self._tally, self._train.early_stop is not None
        record = tally.best if stops_early else tally.last
        assert record is not None
        _check_evaluation(record)
        if tally.skipped_steps == tally.step:
            self._callback.noted("Every step overflowed and was skipped, so nothing was learnt")
        self._log.sync()
        self._write_best()
        with self._published():
            model = self._best if stops_early else state.model_of(self._experiment)
        confusion = self._confusion_of(model) if "accuracy" in record.get("eval", ()) else None
        self._folder.discard(SUMMARY, CONFUSION)  # an extended run's are about the old model
        self._folder.write_arrays(MODEL, model)
        if confusion is not None:
            self._folder.write_json(CONFUSION, confusion.written())
        summary: dict[str, Any] = {
            "run_dir": str(self._folder.path.absolute()),
            "steps": tally.step,
            "skipped_steps": tally.skipped_steps,
            "stopped_early": tally.step < self._experiment.steps,
            "seconds": self._seconds(),
            "samples_per_second": round(tally.samples / tally.stepping_seconds, 1),
            **{part: record[part] for part in ("train", "eval") if part in record},
        }
        if tally.best is not None:
            summary["best"] = {key: tally.best[key] for key in ("epoch", "step", "eval")}
        self._folder.write_json(SUMMARY, summary)
        return summary


def _check_evaluation(record: Record) -> None:
    if "eval" in record and record["eval"]["loss"] is None:
        raise Diverged.shown_by(f"the evaluation loss is not finite after step {record['step']}")
