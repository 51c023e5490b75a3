"""Consistent checkpoints, in TensorFlow's own format."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from psclient import units
from psclient.checkpoints.restoring import Restoration
from psclient.core.queue import CoordinatedClosureQueue
from psclient.membership.membership import Membership
from psclient.rpc import tensors
from psclient.variables.backup import UnsavedValueBackup


class Checkpointer:
    """Saves and restores some objects while no closure is running. `Client.checkpoint` makes it.

    Plain TensorFlow reads the files, with `tf.train.Checkpoint` and the same keyword names.
    """

    def __init__(
        self,
        directory: str,
        keep: int | None,
        options: tf.train.CheckpointOptions | None,
        trackables: dict[str, Any],
        queue: CoordinatedClosureQueue,
        membership: Membership,
        observers: list[Callable[[], object]],
    ) -> None:
        if keep is not None:
            units.check_count("keep", keep)
        if not trackables:
            raise ValueError("Name what to save, as in client.checkpoint(path, model=model).")
        self._directory = directory
        self._queue = queue
        self._membership = membership
        self._observers = observers
        self._lock = threading.RLock()
        self._restoration: Restoration | None = None
        self._checkpoint = tf.train.Checkpoint(**trackables)
        with tf.device(tensors.device_of(tensors.CLIENT)):
            self._checkpoint.save_counter  # noqa: B018  # made on first use, wherever that is
        self._backup = UnsavedValueBackup(self._checkpoint)
        self._options = _reachable(directory, options or tf.train.CheckpointOptions(), membership)
        self._manager = tf.train.CheckpointManager(self._checkpoint, directory, keep)

    def save(self) -> str:
        """Pauses dispatch, waits for the running calls, and saves. Returns the path."""
        with self._at_rest():
            finish_restoring(self)
            # Numbered after what is there, restored or not: a crash in the middle of overwriting
            # the newest checkpoint would leave none.
            newest = re.search(r"\d+$", self._manager.latest_checkpoint or "")
            number = int(newest[0]) + 1 if newest else 1
            path = self._manager.save(number, options=self._options)
            for observer in self._observers.copy():
                observer()
            self._backup.copy_values()
            return path

    def restore(self) -> bool:
        """Restores the newest checkpoint in the directory. Returns whether there was one.

        Slots of an optimizer that has not been built get their values before its first step.

        Raises:
            ValueError: A variable has another shape in the checkpoint, or a trainable one is
                missing from it. Nothing is restored then.
        """
        with self._at_rest():
            found = restore_newest(self)
            self._backup.copy_values()
            return found

    @contextlib.contextmanager
    def _at_rest(self) -> Iterator[None]:
        with self._queue.barrier.paused(), self._membership.reconnect_lock, self._lock:
            try:
                if failure := self._membership.check_ps():
                    raise failure
                yield
            except tf.errors.OpError as error:
                raise self._membership.check_ps() or error from None


def newest(checkpointer: Checkpointer) -> str | None:
    return tf.train.latest_checkpoint(checkpointer._directory)


def restore_newest(checkpointer: Checkpointer) -> bool:
    """`Checkpointer.restore`, for a caller that knows that all is at rest."""
    with checkpointer._lock:
        path = newest(checkpointer)
        if path:
            checkpointer._restoration = Restoration(
                checkpointer._checkpoint, path, checkpointer._options
            )
        return path is not None


def backup_of(checkpointer: Checkpointer) -> UnsavedValueBackup:
    return checkpointer._backup


def finish_restoring(checkpointer: Checkpointer) -> None:
    """Gives their values to the variables that have been made since the last restore."""
    if checkpointer._restoration:
        with checkpointer._lock:
            checkpointer._restoration.finish()


def _reachable(
    directory: str, options: tf.train.CheckpointOptions, membership: Membership
) -> tf.train.CheckpointOptions:
    """Each ps writes its own variables, unless one of them cannot see `directory`."""
    if failure := membership.check_ps():
        raise failure
    probe = os.path.join(directory, f".psclient-probe-{uuid.uuid4().hex}")
    try:
        tf.io.gfile.makedirs(directory)
        tf.io.write_file(probe, "")
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write checkpoints in {directory}: {error.message}") from None
    try:
        for member in membership.of_job("ps"):
            if options.experimental_io_device or not member.channel:
                continue
            try:
                member.channel.run("ReadFile", [tensors.encode_strings([os.fsencode(probe)], ())])
            except tf.errors.OpError:
                logging.warning(
                    "%s cannot see %s, so checkpoints will pass through the client.",
                    member,
                    directory,
                )
                options = copy.copy(options)
                options.experimental_io_device = tensors.device_of(tensors.CLIENT)
    finally:
        tf.io.gfile.remove(probe)
    return options
