"""All the checkpointers of one client."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from psclient import paths, units
from psclient.checkpoints.autosave import Autosaver, check_every
from psclient.checkpoints.checkpointer import CheckpointedObjects, Checkpointer, at_rest
from psclient.checkpoints.export import take_over_exports
from psclient.checkpoints.restoring import Restoration
from psclient.checkpoints.warm_start import WarmStartReport, warm_start
from psclient.clusters.spec import Task
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.membership.membership import Membership
from psclient.variables.recreation import recreate_handles


class CheckpointerSet:
    """One client's checkpointed objects, by directory, and the autosavers of some.

    Attributes:
        by_directory: It is replaced and never changed, so it can be read without a lock.
        recoveries: How many failures of a ps the client has recovered from.
    """

    def __init__(self, queue: CoordinatedClosureQueue, membership: Membership) -> None:
        self.by_directory: dict[str, CheckpointedObjects] = {}
        self.recoveries = 0
        self._queue = queue
        self._membership = membership
        self._at_rest = functools.partial(at_rest, queue.barrier, membership)
        self._lock = threading.RLock()
        self._autosavers: dict[str, Autosaver] = {}  # replaced and never changed, too
        self._observers: list[Callable[[str], object]] = []
        self._rolled_back_to: list[Restoration] = []  # by the latest `roll_back`, the newest last
        self._latest_time = 0.0  # of any checkpoint that has been saved or restored
        take_over_exports(membership)

    def add(
        self,
        directory: str | os.PathLike[str],
        every: int | datetime.timedelta | None,
        keep: int | None,
        options: tf.train.CheckpointOptions | None,
        trackables: dict[str, Any],
    ) -> Checkpointer:
        """Checks the arguments of `Client.checkpoint`, and replaces any for that directory."""
        every = check_every(every)
        if keep is not None:
            keep = units.check_count("keep", keep)
        if not trackables:
            raise ValueError("Name what to save, as in client.checkpoint(path, model=model).")
        path = paths.for_tensorflow(directory)
        with self._lock:
            objects = CheckpointedObjects(path, keep, options, trackables, self._membership)
            save = functools.partial(self.save, objects)
            self._mark_unchanged(objects)
            if replaced := self.by_directory.get(path):  # it may have values yet to give
                objects.restoration = replaced.restoration
                objects.saved_steps = replaced.saved_steps
            self.remove(path)
            self.by_directory = {**self.by_directory, path: objects}
            if every:
                self._autosavers = {**self._autosavers, path: Autosaver(save, every, self._queue)}
        return Checkpointer(save, functools.partial(self._restore, objects))

    def remove(self, directory: str | os.PathLike[str]) -> None:
        """Stops saving to `directory`, and recovering from it."""
        path = paths.absolute(directory)
        with self._lock:
            autosaver = self._autosavers.get(path)
            self.by_directory = {at: kept for at, kept in self.by_directory.items() if at != path}
            self._autosavers = {at: kept for at, kept in self._autosavers.items() if at != path}
            if autosaver:
                autosaver.stop()

    def save(self, objects: CheckpointedObjects) -> str:
        """Saves one directory's objects, and returns the path of the checkpoint."""
        with self._at_rest():
            # Recovery orders directories by this time, so it must rise even if the clock does not.
            self._latest_time = max(time.time(), self._latest_time + 1e-3)
            path = objects.save(self._latest_time)
            self._mark_unchanged(objects)
            for observer in self._observers.copy():
                observer(path)
            objects.backup.copy_values()
            return path

    def save_changed(self) -> None:
        """Saves each directory for which a step has finished since its last save or restore.

        The others may hold initial values that the program is about to replace with saved ones.
        It first waits for any save that another thread has begun.
        """
        with self._at_rest():
            for objects in self.by_directory.values():
                try:
                    if objects.saved_steps != self._queue.barrier.finished_steps:
                        logging.warning("Saved %s.", self.save(objects))
                except (tf.errors.OpError, OSError, ValueError) as error:  # others may still work
                    logging.error("No last checkpoint could be saved: %s", error)

    def warm_start(
        self, path: str | os.PathLike[str], trackables: dict[str, Any]
    ) -> WarmStartReport:
        if not trackables:
            raise ValueError("Name what to load, as in client.warm_start(path, model=model).")
        path = paths.for_tensorflow(path)
        with self._at_rest():
            return warm_start(path, trackables, self._membership)

    def roll_back(self, emptied: Collection[Task]) -> None:
        """Makes the variables of `emptied` ps tasks again, and gives each its newest saved value.

        Every directory is checked before anything changes. No closure may be running.
        """
        everything = list(self.by_directory.values())
        prepared = [(found, each) for each in everything if (found := each.prepare_restore())]
        prepared.sort(key=lambda pair: pair[0].saved.saved_at)
        with recreate_handles(emptied, [objects.backup for objects in everything]):
            for restoration, objects in prepared:  # the newest last, so that it wins
                objects.restore(restoration)
        self._mark_unchanged(*everything)
        self._rolled_back_to = [restoration for restoration, _ in prepared]

    def recovered_from(self, variables: Iterable[Any]) -> str | None:
        """Returns the newest checkpoint from which the latest `roll_back` took any of `variables`.

        If it took none of them, that is the newest from which it took anything.
        """
        wanted = set(map(id, variables))
        holders = [each for each in self._rolled_back_to if each.restored & wanted]
        return next((each.saved.path for each in (holders or self._rolled_back_to)[::-1]), None)

    @contextlib.contextmanager
    def observed_by(self, observer: Callable[[str], object]) -> Iterator[None]:
        """Calls `observer` with the path of each new checkpoint, while all is still at rest."""
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def catch_up(self, deadline: Deadline) -> bool:
        """Waits for the saves that are due. Returns whether there may have been any."""
        autosavers = self._autosavers.values()
        for autosaver in autosavers:
            autosaver.catch_up(deadline)
        return bool(autosavers)

    def notice_new_variables(self) -> None:
        """Tells each directory that tracing may have made variables, the newest restored last."""

        def restored_time(objects: CheckpointedObjects) -> float:
            return restoration.saved.saved_at if (restoration := objects.restoration) else 0

        for objects in sorted(self.by_directory.values(), key=restored_time):
            objects.notice_new_variables()

    def close(self) -> None:
        for directory in self.by_directory:
            self.remove(directory)

    def _restore(self, objects: CheckpointedObjects) -> bool:
        with self._at_rest():
            if restoration := objects.prepare_restore():
                objects.restore(restoration)
                self._mark_unchanged(objects)
                self._latest_time = max(self._latest_time, restoration.saved.saved_at)
            objects.backup.copy_values()
            return restoration is not None

    def _mark_unchanged(self, *everything: CheckpointedObjects) -> None:
        """Has `save_changed` pass over these objects until another step has finished."""
        for objects in everything:
            objects.saved_steps = self._queue.barrier.finished_steps
