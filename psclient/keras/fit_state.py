"""Tracks how far `fit` has got, and takes it back to the newest checkpoint if a ps restarts."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from absl import logging

from psclient.checkpoints.checkpointer import Checkpointer
from psclient.client import Client, internals_of
from psclient.keras import updates
from psclient.keras.batch_sources import BatchSource


class FitState:
    """How far a `fit` has got, and how far it had got when the variables were last saved.

    Attributes:
        epoch: The current epoch, counting from 0.
        logs: This epoch's training logs. It is `None` until all the epoch's batches have run.
    """

    def __init__(self, client: Client, model: keras.Model, source: BatchSource, epoch: int) -> None:
        self.epoch = epoch
        self.logs: dict[str, Any] | None = None
        self._client = client
        self._internals = internals_of(client)
        self._model = model
        self._source = source
        self._lock = threading.Lock()
        self._backups: list[Checkpointer] = []  # with `BackupAndRestore`: saved after each epoch
        self._remember_saved_state()  # sets `_saved` and `_failures_since_save`

    @contextlib.contextmanager
    def following_checkpoints(self, callbacks: keras.callbacks.CallbackList) -> Iterator[None]:
        """Remembers the state of `fit` at every checkpoint that the client saves within the block.

        It saves one at once, so that recovery never goes back to before this `fit`.
        """
        checkpointers = self._internals.checkpoints
        with contextlib.ExitStack() as stack:
            stack.enter_context(checkpointers.observed_by(self._remember_saved_state))
            for checkpointer in checkpointers.all.values():
                checkpointer.save()
            for callback in callbacks.callbacks:
                if isinstance(callback, keras.callbacks.BackupAndRestore):
                    if not checkpointers.all:
                        self._add_own_backup(callback, stack)
                    self._backups = [*checkpointers.all.values()]
            yield

    def next_epoch(self) -> None:
        """Goes to the next epoch, and saves a checkpoint if `BackupAndRestore` is in use."""
        with self._lock:
            self._source.next_epoch()
            self.epoch, self.logs = self.epoch + 1, None
        for backup in self._backups:
            backup.save()

    def recover_from(self, error: tf.errors.OpError) -> None:
        """Recovers from a ps failure, and puts `fit` back to where it was at the last save.

        It raises if no ps has failed, if there is no checkpoint, if the ps does not come back in
        time, or if there have been `max_attempts` failures since the last save.
        """
        internals = self._internals
        failure = internals.membership.check_ps()
        if not failure:
            raise error
        self._failures_since_save += 1
        if (
            not internals.checkpoints.all
            or self._failures_since_save >= internals.queue.max_attempts
        ):
            raise failure from None
        self._client.recover()
        self.epoch, self.logs, position, metrics = self._saved
        for variable, value in metrics:
            variable.assign(value)
        self._source.seek(position)
        history = getattr(self._model, "history", None)
        if history and (undone := sum(epoch >= self.epoch for epoch in history.epoch)):
            for column in (history.epoch, *history.history.values()):
                del column[-undone:]
        logging.warning(
            "fit goes on from epoch %d, batch %d.", self.epoch + 1, self._source.batches_done
        )

    def _remember_saved_state(self) -> None:
        """Keeps the epoch, logs, data position and metrics that belong to the latest save."""
        metrics = [(variable, variable.numpy()) for variable in self._model.metrics_variables]
        with self._lock:
            self._saved = self.epoch, self.logs, self._source.position(), metrics
        self._failures_since_save = 0

    def _add_own_backup(self, callback: Any, stack: contextlib.ExitStack) -> None:
        """Keeps a checkpoint in the directory of a `BackupAndRestore`, until `stack` closes.

        Keras overwrites its one backup file in place, so a ps that fails during that write would
        leave nothing to restore. See `test_through_a_ps_restart`.
        """
        directory = os.path.join(callback.backup_dir, "psclient")
        optimizer_variables = [
            v for each in updates.optimizers_of(self._model) for v in each.variables
        ]
        backup = self._client.checkpoint(
            directory,
            every=None if callback.save_freq == "epoch" else callback.save_freq,
            keep=1,
            variables=[*self._model.variables, *optimizer_variables],
        )
        stack.callback(tf.io.gfile.rmtree, directory)
        stack.callback(self._internals.checkpoints.remove, directory)
        backup.save()
