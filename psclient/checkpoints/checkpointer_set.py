"""All the checkpointers of one client."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from psclient import units
from psclient.checkpoints import autosave
from psclient.checkpoints.checkpointer import Checkpointer
from psclient.checkpoints.directory import CheckpointDirectory, JobStorage
from psclient.checkpoints.export import take_over_exports
from psclient.checkpoints.manifest import Manifest
from psclient.checkpoints.moments import Moments, Sources
from psclient.checkpoints.naming import name_objects
from psclient.checkpoints.objects import CheckpointedObjects
from psclient.checkpoints.restoring import Restoration
from psclient.checkpoints.saving import NotFiniteError
from psclient.checkpoints.warm_start import WarmStartReport, warm_start
from psclient.core.callbacks import refuse_on_worker_thread
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import ParameterServerFailureError
from psclient.kinds import ConcreteFunction, Trackable, Variable
from psclient.membership.membership import Membership
from psclient.variables.entries import Part
from psclient.variables.registry import variable_registry
from psclient.variables.unsaved import Snapshot, parts_in


class CheckpointerSet:
    """One client's checkpointed objects, by directory.

    Args:
        drop_traces: Has the functions that captured some tensors traced again.

    Attributes:
        by_directory: It is replaced and never changed, so it can be read without a lock.
        recoveries: How many failures of a ps the client has recovered from.
        moments: What goes back with the checkpoints.
        storage: The rules of the job that the client is in.
        latest_time: That of the newest checkpoint that has been saved or restored, or 0.
        not_finite: The error of a save that has found such a weight, until a later save or load.
    """

    def __init__(
        self,
        queue: CoordinatedClosureQueue,
        membership: Membership,
        drop_traces: Callable[[list[Any]], object],
    ) -> None:
        self.by_directory: dict[str, CheckpointedObjects] = {}
        self.recoveries = 0
        self.moments = Moments(self._check_ps)
        self.storage = JobStorage()
        self.latest_time = 0.0
        self.not_finite: str | None = None
        self._queue = queue
        self._membership = membership
        self._drop_traces = drop_traces
        self._lock = threading.RLock()
        self._unfinished: list[weakref.ref[Restoration]] = []  # of closed checkpointers
        self._progress: dict[str, Callable[[], Any]] = {}
        self._observers: list[Callable[[CheckpointedObjects], object]] = []
        self._before_rest: list[Callable[[], object]] = []
        self._changes = 0
        self._steps_at_restore: int | None = None  # until the next save
        self._clock = 0.0
        variable_registry().on_creation = self.moments.unsaved.note_creation
        take_over_exports()

    @property
    def is_open(self) -> bool:
        return not self._queue.closed

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        """Within this, no closure runs, no task joins or leaves, and no other thread is at rest.

        The failure of a ps, before or during the block, comes out as `ParameterServerFailureError`.
        """
        refuse_on_worker_thread("save, restore or export")
        with self._queue.barrier.paused(), self._membership.reconnect_lock:
            try:
                self._check_ps()
                self._membership.finish_evictions()
                for prepare in self._before_rest.copy():
                    prepare()
                yield
            except tf.errors.OpError as error:
                raise self._membership.check_ps() or error from None

    @contextlib.contextmanager
    def before_each_rest(self, prepare: Callable[[], object]) -> Iterator[None]:
        """Within this, `at_rest` calls `prepare` once the closures have stopped."""
        self._before_rest.append(prepare)
        try:
            yield
        finally:
            self._before_rest.remove(prepare)

    def add(
        self,
        directory: str | os.PathLike[str],
        every: int | datetime.timedelta | None,
        keep: int | None,
        options: tf.train.CheckpointOptions | None,
        trackables: dict[str, Trackable],
    ) -> CheckpointedObjects:
        """Checks the arguments of `Client.checkpoint`, and replaces any for that directory."""
        every = autosave.check_every(every)
        if keep is not None:
            keep = units.check_count("keep", keep)
        if not trackables:
            raise ValueError("Name what to save, as in client.checkpoint(path, model=model).")
        path = self.storage.locate(directory, to_save=True)
        with self._lock:
            replaced = self.by_directory.get(path)
            place = replaced.directory if replaced else CheckpointDirectory(path)
            objects = CheckpointedObjects(
                place, keep, options, trackables, self._membership, self._drop_traces
            )
            objects.saved_version = self.version
            if replaced:
                replaced.stop_autosaver()
                objects.succeed(replaced)
                self._keep_unfinished(replaced, objects.restoration)
            self.by_directory = {**self.by_directory, path: objects}
            if every:
                save = functools.partial(self._save_if_changed, objects)
                objects.autosaver = autosave.Autosaver(save, every, self._queue)
        return objects

    def checkpointer_of(self, objects: CheckpointedObjects) -> Checkpointer:
        """Returns the user's handle on some objects, which holds them only until it is closed."""
        held, path = [objects], objects.directory.path

        def opened() -> CheckpointedObjects:
            if not (found := held.copy()):
                raise RuntimeError(f"The checkpointer for {path} is closed.")
            if not self.is_open:
                raise closed_error()
            return found[0]

        def close() -> None:
            refuse_on_worker_thread("Checkpointer.close")
            for each in held.copy():
                held.clear()
                self._close(each)

        return Checkpointer(lambda: self.save(opened()), lambda: self.restore(opened()), close)

    def remove(self, objects: CheckpointedObjects) -> None:
        """Stops saving some objects and recovering them, unless others have replaced them."""
        path = objects.directory.path
        with self._lock:
            if self.by_directory.get(path) is objects:
                objects.stop_autosaver()
                self.by_directory = {at: o for at, o in self.by_directory.items() if at != path}
                self._keep_unfinished(objects, None)
            if path not in self.by_directory:
                objects.directory.release()
            if not self.by_directory:
                self.moments.unsaved.clear()
                self.moments.sources = Sources()

    @property
    def version(self) -> tuple[int, int]:
        """A value that is different after each step, and after each `note_change`."""
        return self._queue.barrier.finished_steps, self._changes

    def note_change(self) -> None:
        """Records that state has changed without a step, as at the end of an epoch or a `fit`."""
        self._changes += 1

    def save(self, objects: CheckpointedObjects) -> str:
        """Saves one directory's objects, and returns the path of the checkpoint."""
        with self._ready_to_save(objects):
            return self._save_at_rest(objects)

    def save_all(self) -> None:
        """Saves every directory, at one moment."""
        everything = list(self.by_directory.values())
        for objects in everything:
            objects.directory.claim(to_save=True)
        with self.at_rest() if everything else contextlib.nullcontext():
            for objects in everything:
                self.save(objects)

    def save_changed(self) -> None:
        """Saves each directory whose state may have changed since its last save or restore.

        The others may hold initial values that the program is about to replace with saved ones.
        It first waits for any save that another thread has begun.
        """
        with self.at_rest():
            for objects in self.by_directory.values():
                try:
                    is_idle_backup = objects.is_backup and not self._progress
                    if objects.saved_version != self.version and not is_idle_backup:
                        logging.warning("Saved %s.", self.save(objects))
                except autosave.SAVE_ERRORS as error:  # others may still work
                    logging.error("No last checkpoint could be saved: %s", error)

    def save_at_end(self) -> None:
        """Saves the last state of each directory with automatic saves, as the client closes."""
        if any(each.autosaver for each in self.by_directory.values()) and self.is_open:
            with autosave.ending_all_calls(self._queue):
                self._save_last(self.by_directory.values())

    def restore(self, objects: CheckpointedObjects) -> bool:
        """Restores one directory's newest whole checkpoint, and returns whether it has any."""
        objects.directory.claim(to_save=False)
        with self.at_rest():
            if not (restoration := objects.prepare_restore(is_recovery=False)):
                return False
            self.moments.unsaved.reinitialize(restoration.unsaved_slots)
            snapshot = self._take_snapshot(objects, parts_in(restoration.restored))
            objects.has_restored = True
            objects.directory.adopt(path := restoration.saved.path)
            try:
                objects.restore(restoration)
            finally:  # a ps that fails meanwhile takes the client back to this checkpoint
                self._keep_moment(objects, path, snapshot)
            self._steps_at_restore = self._queue.barrier.finished_steps
            objects.saved_version, self.not_finite = self.version, None
            self.note_time(restoration.saved.saved_at)
            self.latest_time = max(self.latest_time, restoration.saved.saved_at)
            return True

    def note_time(self, saved_at: float) -> None:
        """Makes every later checkpoint newer than `saved_at`, which another clock may have set."""
        self._clock = max(self._clock, saved_at)

    def warm_start(
        self,
        path: str | os.PathLike[str],
        trackables: dict[str, Trackable],
        *,
        continue_schedules: bool,
    ) -> WarmStartReport:
        if not isinstance(continue_schedules, bool):
            raise ValueError(f"continue_schedules must be a bool, not {continue_schedules!r}.")
        if not trackables:
            raise ValueError("Name what to load, as in client.warm_start(path, model=model).")
        found = self.storage.locate(path, to_save=False)
        with self.at_rest():
            needs = self._membership, self._drop_traces
            report = warm_start(found, trackables, *needs, continue_schedules=continue_schedules)
            self.not_finite = None
            if saved := self._saved_parts():  # so that no recovery unloads a frozen model
                items = name_objects(tf.train.Checkpoint(**trackables)).items
                self.moments.unsaved.renew(saved, parts_in(item.thing for item in items))
            return report

    def holders_of(self, variables: Iterable[Variable]) -> list[CheckpointedObjects]:
        """Returns those whose newest checkpoint of this run has any of `variables`."""
        parts = parts_in(variables)
        return [
            each for each in self.by_directory.values() if not parts.isdisjoint(each.saved_parts)
        ]

    @contextlib.contextmanager
    def saving_progress(
        self,
        key: str,
        progress: Callable[[], Any],
        on_save: Callable[[CheckpointedObjects], object],
    ) -> Iterator[None]:
        """Within the block, each checkpoint holds `progress()` under `key`.

        `on_save` is then called with what was saved, while all is still at rest. If the block
        raises, later checkpoints hold the progress that it had made.
        """
        self._progress[key] = progress
        self._observers.append(on_save)
        last = {}
        try:
            yield
        except BaseException:
            last = {key: progress()}
            raise
        finally:
            for objects in self.by_directory.values():
                objects.progress = last
            self._observers.remove(on_save)
            self._progress.pop(key, None)

    def catch_up(self, deadline: Deadline) -> None:
        """Waits for the saves that are due, and raises the error of one that has failed."""
        autosavers = [*filter(None, (each.autosaver for each in self.by_directory.values()))]
        for autosaver in autosavers:
            autosaver.catch_up(deadline)
        if autosavers:
            self._queue.done()

    def notice_new_variables(self, concrete: ConcreteFunction) -> None:
        """Deals with the variables that are new at a trace. The newest restore wins."""
        found = [ref() for ref in self._unfinished]
        found += [objects.restoration for objects in self.by_directory.values()]
        for restoration in sorted(filter(None, found), key=lambda each: each.saved.saved_at):
            restoration.finish()
        self.moments.unsaved.note_trace(concrete)
        # What the program has loaded between a restore and its first step was there at the save.
        if self._steps_at_restore == self._queue.barrier.finished_steps:
            with contextlib.suppress(tf.errors.OpError):  # the first step reports a lost ps
                self.moments.unsaved.renew(self._saved_parts())

    def announce_leaving(self) -> None:
        """Has a job that wants one of the directories wait for this process to end."""
        for objects in self.by_directory.values():
            objects.directory.announce_leaving()

    def close(self) -> None:
        for objects in self.by_directory.values():
            self.remove(objects)
        self._unfinished, variable_registry().on_creation = [], None

    @contextlib.contextmanager
    def _ready_to_save(self, objects: CheckpointedObjects) -> Iterator[None]:
        """Claims the directory, comes to rest, and records how the block ends."""
        try:
            objects.directory.claim(to_save=True)
            with self.at_rest():
                yield
        except Exception as error:
            objects.save_failed = not isinstance(error, ParameterServerFailureError)
            if isinstance(error, NotFiniteError):
                self.not_finite = str(error)
            raise
        objects.save_failed, self.not_finite = False, None

    def _save_at_rest(self, objects: CheckpointedObjects) -> str:
        # Recovery orders directories by this time, so it must rise even if the clock does not.
        self._clock = max(time.time(), self._clock + 1e-3)
        version = self.version
        progress = {key: get() for key, get in self._progress.copy().items()}
        fields = Manifest(self._clock, [], [], progress or objects.progress)
        path, snapshot = objects.save(fields, functools.partial(self._take_snapshot, objects))
        self._keep_moment(objects, path, snapshot)
        self._steps_at_restore = None
        objects.saved_version, self.latest_time = version, fields.saved_at
        for observer in self._observers.copy():
            observer(objects)
        objects.after_save(path, self.storage.deletable)
        return path

    def _keep_moment(self, objects: CheckpointedObjects, path: str, snapshot: Snapshot) -> None:
        objects.snapshot = snapshot
        self.moments.keep(path, snapshot, [each.snapshot for each in self.by_directory.values()])

    def _take_snapshot(self, objects: CheckpointedObjects, parts: set[Part]) -> Snapshot:
        """Copies what is neither among the `parts` of `objects` nor saved in another directory."""
        return self.moments.unsaved.take(parts | self._saved_parts(but=objects))

    def _saved_parts(self, but: CheckpointedObjects | None = None) -> set[Part]:
        others = [each for each in self.by_directory.values() if each is not but]
        return {part for each in others for part in each.saved_parts}

    def _save_if_changed(self, objects: CheckpointedObjects) -> None:
        """Saves, unless no step has finished since a save, a restore or a recovery."""
        if objects.saved_version != self.version:
            with self._ready_to_save(objects):  # which waits for another thread's save or recovery
                if objects.saved_version != self.version:
                    self._save_at_rest(objects)

    def _save_last(self, everything: Collection[CheckpointedObjects]) -> None:
        """Saves those with automatic saves. Raises the first error, unless the user has had it."""
        errors: list[BaseException] = []
        with self._lock:
            has_lost_ps = bool(self._membership.ps_failure)
            for objects in [each for each in everything if each.autosaver and self.is_open]:
                is_known = has_lost_ps or objects.save_failed
                try:
                    self._save_if_changed(objects)
                except autosave.SAVE_ERRORS as error:
                    if self._queue.closed:  # by another thread, which has saved
                        return
                    logging.error("No last checkpoint could be saved: %s", error)
                    errors += autosave.pending_error(self._queue) if is_known else [error]
        if errors:
            raise errors[0]

    def _close(self, objects: CheckpointedObjects) -> None:
        """Ends one checkpointer. What it held then goes back in a recovery as unsaved state."""
        try:
            self._save_last([objects])
        finally:
            self.remove(objects)
            if self.is_open and self.by_directory and not self._membership.ps_failure:
                with contextlib.suppress(ParameterServerFailureError), self.at_rest():
                    self.moments.unsaved.renew(self._saved_parts(), set(objects.saved_parts))

    def _keep_unfinished(self, objects: CheckpointedObjects, heir: Restoration | None) -> None:
        """Goes on with a restore whose checkpointer has ended, while it has values to give."""
        restoration = objects.restoration
        if restoration and restoration is not heir and restoration.leftovers:
            restoration.live_as_long_as_needed()
            self._unfinished = [*self._unfinished, weakref.ref(restoration)]

    def _check_ps(self) -> None:
        if failure := self._membership.check_ps():
            raise failure
