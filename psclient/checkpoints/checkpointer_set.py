"""All the checkpointers of one client."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf
from absl import logging

from psclient import units
from psclient.checkpoints import autosave
from psclient.checkpoints.checkpointer import Checkpointer
from psclient.checkpoints.directory import CheckpointDirectory
from psclient.checkpoints.moments import Sources
from psclient.checkpoints.naming import name_objects
from psclient.checkpoints.objects import CheckpointedObjects
from psclient.checkpoints.restoring import Restoration
from psclient.checkpoints.saver import Finish, Saver, Want
from psclient.checkpoints.warm_start import WarmStartReport, warm_start
from psclient.core.callbacks import refuse_on_worker_thread
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import ParameterServerFailureError
from psclient.kinds import ConcreteFunction, Trackable, Variable
from psclient.membership.membership import Membership
from psclient.variables.registry import variable_registry
from psclient.variables.unsaved import parts_in


class CheckpointerSet:
    """One client's checkpointed objects, by directory.

    Args:
        drop_traces: Has the functions that captured some tensors traced again.

    Attributes:
        by_directory: It is replaced and never changed, so it can be read without a lock.
        recoveries: How many failures of a ps the client has recovered from.
        saver: What saves them.
        moments: What goes back with the checkpoints.
    """

    def __init__(
        self,
        queue: CoordinatedClosureQueue,
        membership: Membership,
        drop_traces: Callable[[list[Any]], object],
    ) -> None:
        self.by_directory: dict[str, CheckpointedObjects] = {}
        self.recoveries = 0
        self.saver = Saver(queue, membership, lambda: self.by_directory.values())
        self.moments = self.saver.moments
        self._queue = queue
        self._membership = membership
        self._drop_traces = drop_traces
        self._lock = threading.RLock()
        self._unfinished: list[weakref.ref[Restoration]] = []  # of closed checkpointers
        variable_registry().on_creation = self.moments.unsaved.note_creation

    @property
    def is_open(self) -> bool:
        return not self._queue.closed

    def add(
        self,
        directory: str | os.PathLike[str],
        trackables: dict[str, Trackable],
        *,
        every: int | datetime.timedelta | None = None,
        increments: int | datetime.timedelta | bool | None = None,
        keep: int | None,
        options: tf.train.CheckpointOptions | None = None,
    ) -> CheckpointedObjects:
        """Checks the arguments of `Client.checkpoint`, and replaces any for that directory."""
        every = autosave.check_interval("every", every)
        is_default = bool(every) and increments is None
        increments = None if increments is False else increments
        increments = autosave.check_interval("increments", increments, ", or False")
        if keep is not None:
            keep = units.check_count("keep", keep)
        if not trackables:
            raise ValueError("Name what to save, as in client.checkpoint(path, model=model).")
        path = self.saver.storage.locate(directory, to_save=True)
        with self._lock:
            replaced = self.by_directory.get(path)
            place = replaced.directory if replaced else CheckpointDirectory(path)
            objects = CheckpointedObjects(
                place, keep, options, trackables, self._membership, self._drop_traces
            )
            objects.saved_version = objects.full_version = self.saver.version
            if replaced:
                replaced.stop_autosavers()
                with self.saver.idle(place):
                    objects.succeed(replaced)
                self._keep_unfinished(replaced, objects.restoration)
            self.by_directory = {**self.by_directory, path: objects}
            self._start_autosavers(objects, every, increments, is_default)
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

        save = self.saver.save
        return Checkpointer(lambda: save(opened()), lambda: self.restore(opened()), close)

    def remove(self, objects: CheckpointedObjects) -> None:
        """Stops saving some objects and recovering them, unless others have replaced them."""
        path = objects.directory.path
        with self._lock:
            if self.by_directory.get(path) is objects:
                objects.stop_autosavers()
                self.by_directory = {at: o for at, o in self.by_directory.items() if at != path}
                self._keep_unfinished(objects, None)
            if path not in self.by_directory:
                with self.saver.idle(objects.directory):
                    objects.directory.release()
            if not self.by_directory:
                self.moments.unsaved.clear()
                self.moments.sources = Sources()

    def save_changed(self) -> None:
        """Saves the least that it can of each directory whose state may have changed.

        The others may hold initial values that the program is about to replace with saved ones.
        It waits for a save of theirs that another thread has begun. No closure may run or start.
        """
        unchanged = []
        for objects in self.by_directory.values():
            try:
                if self.saver.is_fitting or not objects.is_backup:
                    if finish := self.saver.begin(objects, Want.LEAST, after_steps=True):
                        logging.warning("Saved %s.", finish())
                        continue
                unchanged.append(objects.directory)
            except autosave.SAVE_ERRORS as error:  # others may still work
                logging.error("No last checkpoint could be saved: %s", error)
        for directory in unchanged:
            with self.saver.idle(directory):
                pass

    def save_at_end(self) -> None:
        """Saves the last state of each directory with automatic saves, as the client closes."""
        if any(each.autosavers for each in self.by_directory.values()) and self.is_open:
            with autosave.ending_all_calls(self._queue):
                self._save_last(self.by_directory.values())

    def restore(self, objects: CheckpointedObjects) -> bool:
        """Restores one directory's newest whole checkpoint, and returns whether it has any."""
        saver = self.saver
        objects.directory.claim(to_save=False)
        with saver.loading():
            if not (restoration := objects.prepare_restore(is_recovery=False)):
                return False
            saved = restoration.saved
            self.moments.unsaved.reinitialize(restoration.unsaved_slots)
            self.moments.unsaved.prepare()
            snapshot = saver.take_snapshot(objects, parts_in(restoration.restored))
            objects.has_restored = True
            objects.directory.adopt(saved.full_path)
            try:
                objects.restore(restoration)
            finally:  # a ps that fails meanwhile takes the client back to this checkpoint
                objects.snapshot = snapshot
                self.moments.keep(saved.path, saver.moment_of(snapshot))
            objects.note_restored(restoration, saver.version)
            saver.steps_at_restore, saver.not_finite = self._queue.barrier.finished_steps, None
            saver.note_time(saved.saved_at)
            saver.latest_time = max(saver.latest_time, saved.saved_at)
            return True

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
        found = self.saver.storage.locate(path, to_save=False)
        with self.saver.loading():
            needs = self._membership, self._drop_traces
            report = warm_start(found, trackables, *needs, continue_schedules=continue_schedules)
            self.saver.not_finite = None
            if saved := self.saver.saved_parts():  # so that no recovery unloads a frozen model
                items = name_objects(tf.train.Checkpoint(**trackables)).items
                self.moments.unsaved.renew(saved, parts_in(item.thing for item in items))
            return report

    def note_edit(self) -> None:
        """Has the next automatic save take place, although no step may come before it.

        Before any step, restore or save, it would hide the checkpoint that is yet to be restored.
        """
        is_begun = all(each.has_restored or each.saved_at for each in self.by_directory.values())
        if is_begun or self._queue.barrier.finished_steps:
            self.saver.note_change()

    def holders_of(self, variables: Iterable[Variable]) -> list[CheckpointedObjects]:
        """Returns those whose newest checkpoint of this run has any of `variables`."""
        parts = parts_in(variables)
        return [
            each for each in self.by_directory.values() if not parts.isdisjoint(each.saved_parts)
        ]

    def catch_up(self, deadline: Deadline, *, until_whole: bool = True) -> None:
        """Waits for the saves that are due, and raises the error of one that has failed.

        Without `until_whole` it waits only for their moments.
        """
        autosavers = [each for objects in self.by_directory.values() for each in objects.autosavers]
        for autosaver in autosavers:
            autosaver.catch_up(deadline, until_whole=until_whole)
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
        if self.saver.steps_at_restore == self._queue.barrier.finished_steps:
            with contextlib.suppress(tf.errors.OpError):  # the first step reports a lost ps
                self.moments.unsaved.renew(self.saver.saved_parts())

    def announce_leaving(self) -> None:
        """Has a job that wants one of the directories wait for this process to end."""
        for objects in self.by_directory.values():
            objects.directory.announce_leaving()

    def close(self) -> None:
        for objects in self.by_directory.values():
            self.remove(objects)
        self._unfinished, variable_registry().on_creation = [], None

    def _start_autosavers(
        self,
        objects: CheckpointedObjects,
        every: int | datetime.timedelta | None,
        increments: int | datetime.timedelta | None,
        is_default: bool,
    ) -> None:
        begin = functools.partial(self.saver.begin, objects, after_steps=True)

        def begin_increment() -> Finish | None:
            holds_steps = isinstance(increments, int) and self.saver.would_wait_for_full(objects)
            return None if holds_steps else begin(Want.CHANGES)

        def least_seconds() -> float:
            return is_default * objects.pause_seconds / autosave.MOST_PAUSED_SHARE

        needs = self._queue, lambda: self.saver.version
        if every:
            full = functools.partial(begin, Want.FULL)
            objects.autosavers.append(autosave.Autosaver(full, every, *needs))
        if interval := autosave.DEFAULT_INCREMENTS if is_default else increments:
            autosaver = autosave.Autosaver(begin_increment, interval, *needs, least_seconds)
            objects.autosavers.append(autosaver)

    def _save_last(self, everything: Collection[CheckpointedObjects]) -> None:
        """Saves in full those with automatic saves. Raises the first error that is news."""
        errors: list[BaseException] = []
        with self._lock:
            has_lost_ps = bool(self._membership.ps_failure)
            for objects in [each for each in everything if each.autosavers and self.is_open]:
                is_known = has_lost_ps or objects.save_failed
                try:
                    if finish := self.saver.begin(objects, Want.FULL, after_steps=True):
                        finish()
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
                with contextlib.suppress(ParameterServerFailureError), self.saver.at_rest():
                    self.moments.unsaved.renew(self.saver.saved_parts(), set(objects.saved_parts))

    def _keep_unfinished(self, objects: CheckpointedObjects, heir: Restoration | None) -> None:
        """Goes on with a restore whose checkpointer has ended, while it has values to give."""
        restoration = objects.restoration
        if restoration and restoration is not heir and restoration.leftovers:
            restoration.live_as_long_as_needed()
            self._unfinished = [*self._unfinished, weakref.ref(restoration)]
