"""The objects of one `Checkpointer`, with their directory and what has been done there."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from psclient.checkpoints.autosave import Autosaver
from psclient.checkpoints.directory import CheckpointDirectory
from psclient.checkpoints.manifest import Manifest
from psclient.checkpoints.naming import name_objects
from psclient.checkpoints.restoring import Destination, Restoration
from psclient.checkpoints.saving import write_checkpoint
from psclient.checkpoints.transfers import CLIENT_DEVICE, choose_io_device
from psclient.kinds import Trackable
from psclient.membership.membership import Membership
from psclient.tfcompat.keras.state import is_layer
from psclient.variables.entries import Part
from psclient.variables.unsaved import Snapshot, parts_in


class CheckpointedObjects:
    """Some objects and their directory. Saving and restoring need the client to be at rest.

    Attributes:
        autosaver: What saves them automatically, until they are closed or replaced.
        restoration: The latest restore, which may have values for variables yet to be made.
        saved_parts: What the run's newest checkpoint here has a value for.
        saved_at: The time of that checkpoint, or 0.
        saved_version: The client's `version` when these were last saved, restored or set up.
        snapshot: What that checkpoint leaves out.
        has_restored: Whether this run has gone on from a checkpoint of an earlier one.
        is_backup: Whether only a running `fit` has use for saving them.
        save_failed: Whether the latest save has failed, and not through the loss of a ps.
        progress: That of the interrupted `fit` which left the objects as they are, if one did.
    """

    def __init__(
        self,
        directory: CheckpointDirectory,
        keep: int | None,
        options: tf.train.CheckpointOptions | None,
        trackables: dict[str, Trackable],
        membership: Membership,
        drop_traces: Callable[[list[Any]], object],
    ) -> None:
        self.directory = directory
        self.autosaver: Autosaver | None = None
        self.restoration: Restoration | None = None
        self.saved_parts: weakref.WeakSet[Part] = weakref.WeakSet()
        self.saved_at = 0.0
        self.saved_version: object = None
        self.snapshot: Snapshot | None = None
        self.has_restored = self.is_backup = self.save_failed = False
        self.progress: dict[str, Any] = {}
        self._keep = keep
        self._membership = membership
        root = tf.train.Checkpoint(**trackables)
        with tf.device(CLIENT_DEVICE):
            root.save_counter  # noqa: B018  # made on first use, wherever that is
        self._options = copy.copy(options or tf.train.CheckpointOptions())
        self._destination = Destination(root, self._options, membership.strategy, drop_traces)
        if failure := membership.check_ps():
            raise failure
        with self.directory.probe() as file:
            if not self._options.experimental_io_device:
                self._options.experimental_io_device = choose_io_device(membership, file)

    def succeed(self, earlier: CheckpointedObjects) -> None:
        """Takes the directory over. It begins a new run, unless a layer or a variable is shared."""
        if self._models() & earlier._models():
            self.restoration, self.saved_parts = earlier.restoration, earlier.saved_parts
            self.saved_at, self.saved_version = earlier.saved_at, earlier.saved_version
            self.progress, self.snapshot = earlier.progress, earlier.snapshot
            self.has_restored = earlier.has_restored
        else:
            self.directory.disown()

    def stop_autosaver(self) -> None:
        autosaver, self.autosaver = self.autosaver, None
        if autosaver:
            autosaver.stop()

    def save(
        self, fields: Manifest, take_snapshot: Callable[[set[Part]], Snapshot]
    ) -> tuple[str, Snapshot]:
        """Writes the next checkpoint. Returns its path, and a snapshot of what it leaves out."""
        root, leftovers = self._destination.root, None
        if restoration := self.restoration:
            restoration.finish()
            leftovers = restoration.leftovers
        named = name_objects(root)
        parts = parts_in(item.thing for item in named.items)
        snapshot = take_snapshot(parts)
        root.save_counter.assign_add(1)
        with self.directory.adding() as (path, scratch):
            write_checkpoint(root, named, path, scratch, self._options, fields, leftovers)
        self.saved_at, self.saved_parts = fields.saved_at, weakref.WeakSet(parts)
        return path, snapshot

    def after_save(self, path: str, deletable: Callable[[list[str]], list[str]]) -> None:
        """Deletes what is `deletable` of the oldest checkpoints, and calls the user's callbacks."""
        if self._keep:
            self.directory.prune(self._keep, lambda old: self._let_go(deletable(old)))
        for callback in self._options.experimental_write_callbacks or ():
            callback(*[path][: len(inspect.signature(callback).parameters)])

    def prepare_restore(self, *, is_recovery: bool) -> Restoration | None:
        """Finds the newest whole checkpoint and checks that it fits, but changes nothing."""
        membership, io_device = self._membership, self._options.experimental_io_device
        saved = self.directory.open_newest(
            lambda s: s.verify(membership, io_device), own=is_recovery
        )
        return Restoration(self._destination, saved, is_recovery=is_recovery) if saved else None

    def restore(self, restoration: Restoration) -> None:
        """Carries out what `prepare_restore` returned."""
        self.restoration, self.saved_at = restoration, restoration.saved.saved_at
        self.progress = restoration.saved.progress
        restoration.apply()
        self.saved_parts = weakref.WeakSet(parts_in(restoration.restored))

    def _models(self) -> set[int]:
        items = name_objects(self._destination.root).items
        return {id(item.thing) for item in items if item.is_model_state or is_layer(item.thing)}

    def _let_go(self, paths: list[str]) -> list[str]:
        """Returns those of `paths` that no restore needs. Nothing more is restored from them."""
        restoration = self.restoration
        if restoration and restoration.saved.path in paths:
            if not restoration.abandon():
                return [path for path in paths if path != restoration.saved.path]
            self.restoration = None
        return paths
