"""The objects of one `Checkpointer`, with their directory and what has been done there."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from psclient.checkpoints.autosave import Autosaver
from psclient.checkpoints.chain import Chain
from psclient.checkpoints.directory import CheckpointDirectory
from psclient.checkpoints.leftovers import Leftovers
from psclient.checkpoints.naming import name_objects
from psclient.checkpoints.restoring import Destination, Restoration
from psclient.checkpoints.saving import Source
from psclient.checkpoints.transfers import choose_route, client_device
from psclient.kinds import Trackable
from psclient.membership.membership import Membership
from psclient.tfcompat.keras.state import is_layer
from psclient.variables.entries import Part
from psclient.variables.unsaved import Snapshot, parts_in


class CheckpointedObjects:
    """Some objects and their directory. Saving and restoring need the client to be at rest.

    Attributes:
        autosavers: What saves them automatically, until they are closed or replaced.
        chain: What the next increment is added to. With none, the next save is a full one.
        restoration: The latest restore, which may have values for variables yet to be made.
        saved_parts: What the run's newest checkpoint here has a value for.
        saved_at: The time of that checkpoint, or 0.
        marked_at: The time of the moment that it stands for, which is later if nothing changed.
        saved_version: The client's `version` when these were last saved, restored or set up.
        full_version: The same for a full checkpoint, or `None` if increments were restored.
        pause_seconds: How long the last save held up training.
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
        self.autosavers: list[Autosaver] = []
        self.chain: Chain | None = None
        self.restoration: Restoration | None = None
        self.saved_parts: weakref.WeakSet[Part] = weakref.WeakSet()
        self.saved_at = self.marked_at = self.pause_seconds = 0.0
        self.saved_version: object = None
        self.full_version: object = None
        self.snapshot: Snapshot | None = None
        self.has_restored = self.is_backup = self.save_failed = False
        self.progress: dict[str, Any] = {}
        self._keep = keep
        root = tf.train.Checkpoint(**trackables)
        with tf.device(client_device()):
            root.save_counter  # noqa: B018  # made on first use, wherever that is
        options = options or tf.train.CheckpointOptions()
        if failure := membership.check_ps():
            raise failure
        with self.directory.probe() as file:
            route = choose_route(membership, file, options.experimental_io_device)
        self.source = Source(root, route.applied_to(options), route)
        self._destination = Destination(root, self.source.options, membership.strategy, drop_traces)

    def succeed(self, earlier: CheckpointedObjects) -> None:
        """Takes the directory over. It begins a new run, unless a layer or a variable is shared."""
        if self._models() & earlier._models():
            self.restoration, self.saved_parts = earlier.restoration, earlier.saved_parts
            self.saved_at, self.saved_version = earlier.saved_at, earlier.saved_version
            self.marked_at, self.full_version = earlier.marked_at, earlier.full_version
            self.progress, self.snapshot = earlier.progress, earlier.snapshot
            self.has_restored, self.chain = earlier.has_restored, earlier.chain
        else:
            self.directory.disown()
        earlier.chain = None

    def stop_autosavers(self) -> None:
        """Returns when the saves that they have begun are complete."""
        autosavers, self.autosavers = self.autosavers, []
        for autosaver in autosavers:
            autosaver.cancel()
        for autosaver in autosavers:
            autosaver.join()

    def finish_restoring(self) -> Leftovers | None:
        """Gives what has been made since the last restore its values, and returns the rest."""
        if restoration := self.restoration:
            restoration.finish()
        return restoration.leftovers if restoration else None

    def note_saved(
        self, marked_at: float, saved_at: float, parts: set[Part], snapshot: Snapshot
    ) -> None:
        self.marked_at, self.saved_at = marked_at, saved_at
        self.saved_parts, self.snapshot = weakref.WeakSet(parts), snapshot

    def prune(self, deletable: Callable[[list[str]], list[str]]) -> None:
        """Deletes what is `deletable` of the oldest checkpoints, with their increments."""
        if self._keep:
            self.directory.prune(self._keep, lambda old: self._let_go(deletable(old)))

    def call_back(self, path: str) -> None:
        """Tells the user's callbacks of a full checkpoint."""
        for callback in self.source.options.experimental_write_callbacks or ():
            callback(*[path][: len(inspect.signature(callback).parameters)])

    def prepare_restore(self, *, is_recovery: bool) -> Restoration | None:
        """Finds the newest whole checkpoint and checks that it fits, but changes nothing."""
        route = self.source.route
        saved = self.directory.open_newest(lambda each: each.verify(route), own=is_recovery)
        return Restoration(self._destination, saved, is_recovery=is_recovery) if saved else None

    def restore(self, restoration: Restoration) -> None:
        """Carries out what `prepare_restore` returned."""
        saved, self.restoration, self.chain = restoration.saved, restoration, None
        self.saved_at = self.marked_at = saved.saved_at
        self.progress = saved.progress
        restoration.apply()
        self.saved_parts = weakref.WeakSet(parts_in(restoration.restored))
        if saved.is_last and saved.digest:  # which an older format lacks
            self.chain = Chain.after_restore(saved, restoration.unmoved)
        restoration.unmoved = {}

    def note_restored(self, restoration: Restoration, version: object) -> None:
        self.saved_version = version
        self.full_version = None if restoration.saved.chain[1:] else version

    def _models(self) -> set[int]:
        items = name_objects(self._destination.root).items
        return {id(item.thing) for item in items if item.is_model_state or is_layer(item.thing)}

    def _let_go(self, paths: list[str]) -> list[str]:
        """Returns those of `paths` that no restore needs. Nothing more is restored from them."""
        restoration = self.restoration
        if restoration and restoration.saved.full_path in paths:
            if not restoration.abandon():
                return [path for path in paths if path != restoration.saved.full_path]
            self.restoration = None
        return paths
