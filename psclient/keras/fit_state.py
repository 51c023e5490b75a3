"""Tracks how far `fit` has got, keeps that in each checkpoint, and goes back to it.

The checkpoint is the only record of a fit's progress. Under the fit's key it holds:

- `epoch` and `logs`: As the attributes of `FitState`.
- `number`: Counts these records, since a later checkpoint may repeat an earlier one.
- `position`: What the source's `bookmark` gave.
- `swapped`: Whether each `SwapEMAWeights` had put the averages in the model.
- `backup`: The directory of the `BackupAndRestore` callback, or `null`.
"""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from psclient.checkpoints.objects import CheckpointedObjects
from psclient.client import Client, internals_of
from psclient.keras.backup import Backup, Interrupted
from psclient.keras.recoveries import Recoveries
from psclient.keras.source_protocol import BatchSource
from psclient.tfcompat.keras import fitting
from psclient.variables.unsaved import parts_in


class FitState:
    """How far a `fit` has got.

    Attributes:
        source: The data that it trains on.
        callbacks: Its callbacks.
        epochs: The epoch to stop after, counting from 1.
        epoch: The current epoch, counting from 0.
        logs: This epoch's training logs. It is `None` until all the epoch's batches have run.
    """

    def __init__(
        self,
        client: Client,
        model: keras.Model,
        source: BatchSource,
        callbacks: keras.callbacks.CallbackList,
        epoch: int,
        epochs: int,
    ) -> None:
        self.source, self.callbacks, self.epochs = source, callbacks, epochs
        self.epoch = epoch
        self.logs: dict[str, Any] | None = None
        self._checkpoints = internals_of(client).checkpoints
        self._saver = self._checkpoints.saver
        self._model = model
        self._key = uuid.uuid4().hex
        self._number = 0
        self._lock = threading.Lock()
        self._backup: Backup | None = None
        self._recoveries = Recoveries(client)
        self._history_sizes: dict[int, list[tuple[int, dict[str, int]]]] = {}  # before each epoch
        self._histories = _those_of(keras.callbacks.History, callbacks)
        self._swaps = _those_of(keras.callbacks.SwapEMAWeights, callbacks)
        self._backup_callbacks = _those_of(keras.callbacks.BackupAndRestore, callbacks)

    def backing_up(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which `on_train_begin` goes on from the backup, if there is one."""
        if not self._backup_callbacks:
            return contextlib.nullcontext()
        self._backup = Backup(self._backup_callbacks[0], self._model, self._checkpoints)
        return self._backup.in_use(self._resume)

    @contextlib.contextmanager
    def following_checkpoints(self) -> Iterator[None]:
        """Puts the progress of `fit` in every checkpoint that the client saves within the block.

        It saves what has changed at once, so that recovery need not go back to before this `fit`.
        """
        self._note_history_sizes(self.epoch)
        with self._saver.saving_progress(self._key, self._progress, self._note_save):
            self._saver.save_all()
            yield

    def next_epoch(self) -> None:
        """Goes to the next epoch, and saves a checkpoint if `BackupAndRestore` is in use."""
        self._note_history_sizes(self.epoch + 1)
        with self._lock:
            self.source.next_epoch()
            self.epoch, self.logs = self.epoch + 1, None
        self._saver.note_change()
        if self._backup:
            self._saver.save_all()

    def recover_from(self, error: tf.errors.OpError) -> None:
        """Recovers from a ps failure, and puts `fit` back to where it was at that checkpoint."""
        while True:
            self._recoveries.recover_from(error)
            try:
                return self._follow_recovery()
            except tf.errors.OpError as again:
                error = again

    def _follow_recovery(self) -> None:
        saved = self._checkpoints.moments.sources.newest_of(parts_in(self._model.trainable_weights))
        if not saved or self._key not in saved.progress:
            raise RuntimeError(
                f"A ps failed, and the variables have gone back to {saved and saved.path}, which "
                "this fit did not save, so it cannot tell where to go on. Call fit again."
            )
        self._go_to(saved.progress[self._key])
        first = min(self._history_sizes)
        sizes = self._history_sizes.setdefault(self.epoch, self._history_sizes[first])
        for history, (epochs, columns) in zip(self._histories, sizes, strict=True):
            del history.epoch[epochs:]
            for name in list(history.history):
                del history.history[name][columns.get(name, 0) :]
                if name not in columns:
                    del history.history[name]

    def _resume(self, interrupted: Interrupted) -> None:
        assert self._backup
        self._key, progress = interrupted.key or self._key, interrupted.progress
        self._number = progress.get("number", 0)
        if "position" not in progress:  # the model is newer than all that this fit saved
            progress = {"epoch": max(self.epoch, progress["epoch"])}
        try:
            self._go_to(progress)
        except ValueError as error:
            raise ValueError(
                f"The backup in {self._backup.directory} cannot be used with this data. Delete it "
                f"to start afresh. {error}"
            ) from None

    def _go_to(self, progress: dict[str, Any]) -> None:
        with self._lock:
            if "position" in progress:
                self.source.go_back(progress["position"])
            self.epoch, self.logs = progress["epoch"], progress.get("logs")
        for swap, swapped in zip(self._swaps, progress.get("swapped", ()), strict=False):
            fitting.set_swapped(swap, swapped)
        text = "fit goes on from epoch %d, batch %d."
        logging.warning(text, self.epoch + 1, self.source.batches_done)

    def _progress(self) -> dict[str, Any]:
        with self._lock:
            epoch, logs, position = self.epoch, self.logs, self.source.bookmark()
            self._number = number = self._number + 1
        arrays = {name: np.asarray(value) for name, value in (logs or {}).items()}
        numbers = {
            name: each.tolist() for name, each in arrays.items() if each.dtype.kind in "biuf"
        }
        return {
            "number": number,
            "epoch": epoch,
            "logs": None if logs is None else numbers,
            "position": position,
            "swapped": [*map(fitting.is_swapped, self._swaps)],
            "backup": self._backup and self._backup.directory,
        }

    def _note_save(self, objects: CheckpointedObjects, progress: Mapping[str, Any]) -> None:
        """Forgets what is before a save, unless the model's weights would go back to another."""
        holders = self._checkpoints.holders_of(self._model.trainable_weights)
        if self._key in progress and (objects in holders or not holders):
            self._recoveries.note_progress()
            self.source.note_save(progress[self._key]["position"])

    def _note_history_sizes(self, epoch: int) -> None:
        """Notes how long each column is, since not every epoch adds to every column."""
        self._history_sizes[epoch] = [
            (len(history.epoch), {name: len(column) for name, column in history.history.items()})
            for history in self._histories
        ]


def _those_of(kind: type, callbacks: keras.callbacks.CallbackList) -> list[Any]:
    return [each for each in callbacks.callbacks if isinstance(each, kind)]
