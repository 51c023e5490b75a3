"""Tells the live page how far `fit` has got, and what its loss and metrics are."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.keras.batch_hooks import Logs
from psclient.keras.fit_state import FitState
from psclient.observe.training import EpochReport, TrainingRecord

_REPORT_SECONDS = 0.25
# A metric's sum and count are read while other workers add to them, so at first it can be far out.
_BATCHES_NOT_PLOTTED = 10


class FitReporter:
    """Writes the progress of one `fit` to a `TrainingRecord`, a few times a second at most.

    Args:
        x: The data of the `fit`. Its shards measure an epoch whose length is not known.
    """

    def __init__(self, record: TrainingRecord, state: FitState, x: Any) -> None:
        self._record = record
        self._state = state
        self._dataset = dataset_internals(x) if isinstance(x, ShardedDataset) else None
        self._batches = 0
        self._next_report = 0.0

    def begin_epoch(self, batches_done: int) -> None:
        self._batches = batches_done
        self._report("training")

    def end_batch(self, batches_done: int, logs: Logs | None) -> None:
        self._batches = batches_done
        loss = logs.get("loss") if logs else None
        if loss is not None and (self._record.not_finite or not np.isfinite(loss).all()):
            self._record.note_loss(loss, self._state.epoch, batches_done)
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _REPORT_SECONDS
            self._report("training")
            if logs and batches_done > _BATCHES_NOT_PLOTTED:
                self._record.note_logs(logs)

    def begin_validation(self) -> None:
        self._report("validating")

    def end_epoch(self, logs: Logs) -> None:
        self._report("finished")
        self._record.note_loss(logs.get("loss"), self._state.epoch, self._batches)
        self._record.note_logs(logs)

    def _report(self, stage: str) -> None:
        state = self._state
        done, total, unit = self._batches, state.source.length, "batches"
        if total is None and self._dataset:
            positions = self._dataset.epoch_state.positions
            done, total, unit = positions.finished_count, positions.count, "shards"
        report = EpochReport(state.epoch, state.epochs, self._batches, done, total, unit, stage)
        self._record.note_epoch(report)
