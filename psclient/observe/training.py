"""The record of how far training has got, and of its loss and metrics over time."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.data.epochs.totals import EpochProgress, ProgressFn

_POINTS_KEPT = 300


class EpochReport(NamedTuple):
    """How far the latest epoch has got.

    Attributes:
        epoch: Its number, counting from 0.
        epochs: How many there will be, if that is known.
        batches: How many of its batches have run.
        done: How many of `total` are done.
        total: The size of the epoch in `unit`, if that is known.
        unit: "batches" or "shards".
        stage: "training", "validating", "finished" or "stopped" (before its end).
    """

    epoch: int
    epochs: int | None
    batches: int
    done: int
    total: int | None
    unit: str
    stage: str = "training"


class Curve:
    """One metric's values over time. As it grows its points thin out, so it covers all the run.

    Attributes:
        points: Pairs of a `time.perf_counter` and a value. The last is always the latest. The list
            is replaced and never changed, so any thread may read it.
    """

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []
        self._least_gap = 0.0

    def add(self, now: float, value: float) -> None:
        points = self.points
        if len(points) > 1 and points[-1][0] - points[-2][0] < self._least_gap:
            points = points[:-1]
        if len(points) >= _POINTS_KEPT:
            points = points[::2]
            self._least_gap = (now - points[0][0]) / len(points)
        self.points = [*points, (now, value)]


class TrainingRecord:
    """What `run_epoch` and `Trainer.fit` have reported. They write it, and any thread reads it.

    Attributes:
        epoch: The latest report, or `None` before the first.
        curves: Each of the trainer's logs that is one number, by name.
        not_finite: A sentence about the latest loss, if that is not finite.
    """

    def __init__(self) -> None:
        self.epoch: EpochReport | None = None
        self.curves: dict[str, Curve] = {}
        self.not_finite: str | None = None
        self._pace_from = (0.0, 0)  # the time and the `done` of this epoch's first report

    def note_epoch(self, report: EpochReport) -> None:
        old = self.epoch
        goes_on = old and (old.epoch, old.stage) == (report.epoch, "training")
        if not (old and goes_on and old.done <= report.done):
            self._pace_from = time.perf_counter(), report.done
        self.epoch = report

    def note_logs(self, logs: Mapping[str, Any]) -> None:
        """Adds a point for each of `logs` that is one number."""
        now = time.perf_counter()
        for name, value in logs.items():
            if isinstance(value, int | float | np.number | np.ndarray) and np.ndim(value) == 0:
                with contextlib.suppress(TypeError, ValueError):
                    number = float(value)
                    self.curves.setdefault(str(name), Curve()).add(now, number)

    def note_loss(self, loss: Any, epoch: int, batches: int) -> None:
        """Records whether a loss is finite after so many batches. It may be any structure."""
        numbers = [np.asarray(each) for each in tf.nest.flatten(loss)]
        bad = [each[~np.isfinite(each)] for each in numbers if each.dtype.kind == "f"]
        if not (bad := [each for each in bad if each.size]):
            self.not_finite = None
        elif not self.not_finite:
            where = f"batch {batches:,} of epoch {epoch + 1}"
            self.not_finite = f"The loss is not finite: it has been {bad[0][0]} since {where}."

    def seconds_left(self) -> float | None:
        """Returns how long the epoch will take at its pace so far, if that can be told."""
        report, (began, first) = self.epoch, self._pace_from
        if not (report and report.stage == "training" and report.total and report.done > first):
            return None
        pace = (time.perf_counter() - began) / (report.done - first)
        return pace * max(0, report.total - report.done)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Marks the epoch as finished when the block ends, or as stopped if it raises."""
        stage = "stopped"
        try:
            yield
            stage = "finished"
        finally:
            if (report := self.epoch) and report.stage != "finished":
                self.epoch = report._replace(stage=stage)

    @contextlib.contextmanager
    def following_epoch(self, progress: ProgressFn | None) -> Iterator[ProgressFn]:
        """Gives `run_epoch` a function that records its progress, and then calls `progress`."""

        def report(now: EpochProgress) -> None:
            shards = now.finished_shards, now.shards, "shards"
            self.note_epoch(EpochReport(now.epoch, None, now.batches, *shards))
            loss = now.total.get("loss") if isinstance(now.total, Mapping) else now.total
            self.note_loss(loss, now.epoch, now.batches)
            if progress:
                progress(now)

        with self.running():
            yield report
