"""Tracks how far `fit` has got, and takes it back to the newest checkpoint if a ps restarts."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from absl import logging

from psclient.client import Client, internals_of
from psclient.keras import _private, steps
from psclient.keras.source_protocol import BatchSource

_MOST_SNAPSHOTS = 100  # recovery goes further back than the newest only past damaged checkpoints


class _Snapshot(NamedTuple):
    """How far `fit` had got when one checkpoint was saved."""

    epoch: int
    logs: dict[str, Any] | None
    position: Any
    swapped: list[bool]  # whether each `SwapEMAWeights` had put the averages in the model
    metrics: list[tuple[keras.Variable, Any]]


class FitState:
    """How far a `fit` has got, and how far it had got at each checkpoint.

    Attributes:
        epoch: The current epoch, counting from 0.
        logs: This epoch's training logs. It is `None` until all the epoch's batches have run.
    """

    def __init__(self, client: Client, model: keras.Model, source: BatchSource, epoch: int) -> None:
        self.epoch = epoch
        self.logs: dict[str, Any] | None = None
        self._client = client
        self._internals = internals_of(client)
        self._checkpoints = self._internals.checkpoints
        self._model = model
        self._source = source
        self._lock = threading.Lock()
        self._saves_each_epoch = False  # as `BackupAndRestore` asks
        self._snapshots: dict[str, _Snapshot] = {}  # by the checkpoint's path
        self._failures_since_save = 0
        self._recoveries = self._checkpoints.recoveries  # those that this `fit` has allowed for
        self._histories: list[keras.callbacks.History] = []
        self._swaps: list[keras.callbacks.SwapEMAWeights] = []
        self._history_sizes: dict[int, list[tuple[int, dict[str, int]]]] = {}  # before each epoch

    @contextlib.contextmanager
    def following_checkpoints(self, callbacks: keras.callbacks.CallbackList) -> Iterator[None]:
        """Remembers the state of `fit` at every checkpoint that the client saves within the block.

        It saves one at once, so that recovery need not go back to before this `fit`.
        """
        self._histories = [c for c in callbacks.callbacks if isinstance(c, keras.callbacks.History)]
        self._swaps = [
            c for c in callbacks.callbacks if isinstance(c, keras.callbacks.SwapEMAWeights)
        ]
        self._note_history_sizes(self.epoch)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._checkpoints.observed_by(self._take_snapshot))
            self._save_everywhere()
            for callback in callbacks.callbacks:
                if isinstance(callback, keras.callbacks.BackupAndRestore):
                    if not self._checkpoints.by_directory:
                        self._add_own_backup(callback, stack)
                    self._saves_each_epoch = True
            yield

    def next_epoch(self) -> None:
        """Goes to the next epoch, and saves a checkpoint if `BackupAndRestore` is in use."""
        self._note_history_sizes(self.epoch + 1)
        with self._lock:
            self._source.next_epoch()
            self.epoch, self.logs = self.epoch + 1, None
        if self._saves_each_epoch:
            self._save_everywhere()

    def recover_from(self, error: tf.errors.OpError) -> None:
        """Recovers from a ps failure, and puts `fit` back to where it was at that checkpoint.

        It raises if no ps has failed, if there is no checkpoint, if the ps does not come back in
        time, or if there have been `max_attempts` failures since the last save.
        """
        while True:
            failure = self._internals.membership.check_ps()
            # With no failure now, another thread may have recovered from it first.
            if not failure and self._recoveries == self._checkpoints.recoveries:
                raise error
            self._failures_since_save += 1
            too_often = self._failures_since_save >= self._internals.queue.max_attempts
            if too_often or not self._checkpoints.by_directory:
                raise failure or error from None
            self._client.recover()
            self._recoveries = self._checkpoints.recoveries
            try:
                return self._go_back(self._checkpoints.recovered_from(self._model.weights))
            except tf.errors.OpError as again:
                error = again

    def _go_back(self, path: str | None) -> None:
        if path not in self._snapshots:
            raise RuntimeError(
                f"A ps failed, and the variables have gone back to {path}, which this fit did not "
                "save, so it cannot tell where to go on. Call fit again."
            )
        snapshot = self._snapshots[path]
        with self._lock:
            self.epoch, self.logs = snapshot.epoch, snapshot.logs
            self._source.seek(snapshot.position)
        sizes = self._history_sizes[self.epoch]
        for history, (epochs, columns) in zip(self._histories, sizes, strict=True):
            del history.epoch[epochs:]
            for name in list(history.history):
                del history.history[name][columns.get(name, 0) :]
                if name not in columns:
                    del history.history[name]
        for swap, swapped in zip(self._swaps, snapshot.swapped, strict=True):
            _private.set_swapped(swap, swapped)
        for variable, value in snapshot.metrics:
            variable.assign(value)
        text = "fit goes on from epoch %d, batch %d."
        logging.warning(text, self.epoch + 1, self._source.batches_done)

    def _save_everywhere(self) -> None:
        for objects in self._checkpoints.by_directory.values():
            self._checkpoints.save(objects)

    def _note_history_sizes(self, epoch: int) -> None:
        """Notes how long each column is, since not every epoch adds to every column."""
        self._history_sizes[epoch] = [
            (len(history.epoch), {name: len(column) for name, column in history.history.items()})
            for history in self._histories
        ]

    def _take_snapshot(self, path: str) -> None:
        """Keeps the epoch, logs, data position and metrics that belong to a new checkpoint."""
        swapped = [*map(_private.is_swapped, self._swaps)]
        with self._lock:
            snapshot = _Snapshot(self.epoch, self.logs, self._source.position(), swapped, [])
        # It is kept before the metrics are read, as the checkpoint counts even if that fails.
        self._snapshots[path], self._failures_since_save = snapshot, 0
        if len(self._snapshots) > _MOST_SNAPSHOTS:
            del self._snapshots[next(iter(self._snapshots))]
        snapshot.metrics.extend((v, v.numpy()) for v in self._model.metrics_variables)

    def _add_own_backup(self, callback: Any, stack: contextlib.ExitStack) -> None:
        """Keeps a checkpoint in the directory of a `BackupAndRestore`, until `stack` closes.

        Keras overwrites its one backup file in place, so a ps that fails during that write would
        leave nothing to restore. See `test_through_a_ps_restart`.
        """
        directory = os.path.join(callback.backup_dir, "psclient")
        optimizer_variables = [
            v for each in steps.optimizers_of(self._model) for v in each.variables
        ]
        by_batches = callback.save_freq != "epoch" and callback.save_freq > 0  # it may be False
        backup = self._client.checkpoint(
            directory,
            every=int(callback.save_freq) if by_batches else None,
            keep=1,
            variables=[*self._model.variables, *optimizer_variables],
        )
        stack.callback(tf.io.gfile.rmtree, directory)
        stack.callback(self._checkpoints.remove, directory)
        backup.save()
