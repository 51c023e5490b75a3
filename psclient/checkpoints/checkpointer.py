"""`Checkpointer`: some objects, and the directory in which they are saved."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from psclient.checkpoints.directory import CheckpointDirectory
from psclient.checkpoints.restoring import Restoration
from psclient.checkpoints.saving import write_checkpoint
from psclient.checkpoints.transfers import CLIENT_DEVICE, choose_io_device, reading_devices
from psclient.core.queue_parts.barrier import DispatchBarrier
from psclient.membership.membership import Membership
from psclient.variables.backup import UnsavedValueBackup


class Checkpointer:
    """Saves and restores some objects while no closure is running. `Client.checkpoint` makes it.

    Plain TensorFlow reads the files, with `tf.train.Checkpoint` and the same keyword names.
    """

    def __init__(self, save: Callable[[], str], restore: Callable[[], bool]) -> None:
        self._save = save
        self._restore = restore

    def save(self) -> str:
        """Pauses dispatch, waits for the running calls, and saves. Returns the checkpoint's path.

        Raises:
            ValueError: A model holds a variable that cannot be saved. The message names it.

        Example:
            ```python
            with client.strategy.scope():
                steps = tf.Variable(0)
            assert client.checkpoint("checkpoints", steps=steps).save().endswith("ckpt-1")
            ```
        """
        return self._save()

    def restore(self) -> bool:
        """Restores the newest whole checkpoint. Returns `False` only if nothing was ever saved.

        Variables are matched by name. A checkpoint with a missing, short or corrupt file is passed
        over, with a warning. The slots of an optimizer get their values before its first step.

        Raises:
            ValueError: A variable has another shape in the checkpoint, a trainable one is missing
                from it, or a `ShardedDataset` has other data. Nothing is restored then.
            tf.errors.DataLossError: No checkpoint is whole. Nothing is restored then.

        Example:
            ```python
            with client.strategy.scope():
                steps = tf.Variable(0)
            checkpointer = client.checkpoint("checkpoints", steps=steps)
            if not checkpointer.restore():
                checkpointer.save()
            ```
        """
        return self._restore()


class CheckpointedObjects:
    """The objects of one `Checkpointer`, and their directory.

    Apart from `notice_new_variables`, its methods must be called within `at_rest`.

    Attributes:
        backup: Copies of the small variables that are not among the objects.
        restoration: The latest restore, which may have values for variables yet to be made.
        saved_steps: How many steps had finished when these were last saved, restored or set up.
    """

    def __init__(
        self,
        directory: str,
        keep: int | None,
        options: tf.train.CheckpointOptions | None,
        trackables: dict[str, Any],
        membership: Membership,
    ) -> None:
        self.directory = CheckpointDirectory(directory)
        self.restoration: Restoration | None = None
        self.saved_steps = 0
        self._keep = keep
        self._membership = membership
        self._lock = threading.RLock()  # keeps tracing from finishing a restore during a save
        self._root = tf.train.Checkpoint(**trackables)
        with tf.device(CLIENT_DEVICE):
            self._root.save_counter  # noqa: B018  # made on first use, wherever that is
        self.backup = UnsavedValueBackup(self._root)
        self._options = copy.copy(options or tf.train.CheckpointOptions())
        if failure := membership.check_ps():
            raise failure
        with self.directory.probe() as file:
            if not self._options.experimental_io_device:
                self._options.experimental_io_device = choose_io_device(membership, file)

    def save(self, saved_at: float) -> str:
        """Writes the next checkpoint, deletes the oldest, and returns the new one's path."""
        with self._lock:
            self._finish_restoring()
            self._root.save_counter.assign_add(1)
            with self.directory.adding(self._keep, self._may_delete) as (path, scratch):
                write_checkpoint(self._root, path, scratch, saved_at, self._options)
            if self.restoration and self.restoration.is_needed:
                warnings.warn(
                    f"{self.restoration.saved.path} has values for a layer or an optimizer that "
                    "has not been built, and new checkpoints lack those until it has been.",
                    stacklevel=2,
                )
        for callback in self._options.experimental_write_callbacks or ():
            callback(*[path][: len(inspect.signature(callback).parameters)])
        return path

    def prepare_restore(self) -> Restoration | None:
        """Finds the newest whole checkpoint and checks that it fits, but changes nothing."""
        devices = reading_devices(self._membership, self._options.experimental_io_device)
        saved = self.directory.open_newest(lambda path: devices)
        if not saved:
            return None
        return Restoration(self._root, saved, self._options, self._membership.strategy)

    def restore(self, restoration: Restoration) -> None:
        """Carries out what `prepare_restore` returned."""
        with self._lock:
            self.restoration = restoration
            restoration.apply()

    def notice_new_variables(self) -> None:
        """Gives their saved values to the variables that have been made since the last restore."""
        self.backup.expect_new_variables()
        if self.restoration:
            with self._lock:
                self._finish_restoring()

    def _finish_restoring(self) -> None:
        if self.restoration:
            self.restoration.finish()

    def _may_delete(self, path: str) -> bool:
        """Returns whether an old checkpoint can go. If so, nothing more is restored from it."""
        if self.restoration and self.restoration.saved.path == path:
            if self.restoration.is_needed:
                return False
            self.restoration = None
        return True


@contextlib.contextmanager
def at_rest(barrier: DispatchBarrier, membership: Membership) -> Iterator[None]:
    """Within this, no closure runs, no task joins or leaves, and no other thread is at rest.

    The failure of a ps, before or during the block, comes out as `ParameterServerFailureError`.
    """
    with barrier.paused(), membership.reconnect_lock:
        try:
            if failure := membership.check_ps():
                raise failure
            membership.finish_evictions()
            yield
        except tf.errors.OpError as error:
            raise membership.check_ps() or error from None
