"""Taking `fit` back to the newest checkpoint when a ps has restarted."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf
from absl import logging

from psclient.checkpoints.checkpointer import Checkpointer
from psclient.keras import updates
from psclient.keras.sources import Source

if TYPE_CHECKING:
    from psclient.client import Client


class FitState:
    """How far a `fit` has got, and how far it had got when the variables were last saved.

    Attributes:
        logs: This epoch's training logs, once all its batches have been run.
    """

    def __init__(self, client: Client, model: keras.Model, source: Source, epoch: int) -> None:
        self.epoch = epoch
        self.logs: dict[str, Any] | None = None
        self._client = client
        self._model = model
        self._source = source
        self._lock = threading.Lock()
        self._backups: list[Checkpointer] = []  # saved after each epoch
        self._note_save()

    @contextlib.contextmanager
    def kept(self, callbacks: keras.callbacks.CallbackList) -> Iterator[None]:
        """Follows the client's checkpoints, having saved the state that `fit` starts from."""
        known = self._client._checkpoints
        with contextlib.ExitStack() as stack:
            stack.enter_context(known.observed_by(self._note_save))
            for checkpointer in known.all.values():
                checkpointer.save()
            for callback in callbacks.callbacks:
                if isinstance(callback, keras.callbacks.BackupAndRestore):
                    if not known.all:
                        self._back_up_beside(callback, stack)
                    self._backups = [*known.all.values()]
            yield

    def next_epoch(self) -> None:
        with self._lock:
            self._source.next_epoch()
            self.epoch, self.logs = self.epoch + 1, None
        for backup in self._backups:
            backup.save()

    def recover_from(self, error: tf.errors.OpError) -> None:
        """Raises unless a ps is to blame, is back in time, and there is a checkpoint."""
        client = self._client
        failure = client._membership.check_ps()
        if not failure:
            raise error
        self._setbacks += 1
        if not client._checkpoints.all or self._setbacks >= client._queue.max_attempts:
            raise failure from None
        client.recover()
        self.epoch, self.logs, mark, metrics = self._saved
        for variable, value in metrics:
            variable.assign(value)
        self._source.return_to(mark)
        history = getattr(self._model, "history", None)
        if history and (undone := sum(epoch >= self.epoch for epoch in history.epoch)):
            for column in (history.epoch, *history.history.values()):
                del column[-undone:]
        logging.warning("fit goes on from epoch %d, batch %d.", self.epoch + 1, self._source.taken)

    def _note_save(self) -> None:
        metrics = [(variable, variable.numpy()) for variable in self._model.metrics_variables]
        with self._lock:
            self._saved = self.epoch, self.logs, self._source.mark(), metrics
        self._setbacks = 0

    def _back_up_beside(self, callback: Any, stack: contextlib.ExitStack) -> None:
        """Keras overwrites its one file in place, so a ps that fails during that leaves none."""
        directory = os.path.join(callback.backup_dir, "psclient")
        state = [v for each in updates.optimizers_of(self._model) for v in each.variables]
        backup = self._client.checkpoint(
            directory,
            every=None if callback.save_freq == "epoch" else callback.save_freq,
            keep=1,
            variables=[*self._model.variables, *state],
        )
        stack.callback(tf.io.gfile.rmtree, directory)
        stack.callback(self._client._checkpoints.remove, directory)
        backup.save()
