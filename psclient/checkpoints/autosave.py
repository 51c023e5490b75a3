"""A client's checkpointers, and saving them without being asked."""

from __future__ import annotations

import contextlib
import datetime
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from psclient import paths, units
from psclient.checkpoints.checkpointer import Checkpointer, backup_of, finish_restoring
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.scheduler.state import DispatchLimit
from psclient.errors import ParameterServerFailureError
from psclient.membership.membership import Membership
from psclient.tfcompat.patches import own_executor


class CheckpointerSet:
    """One checkpointer for each directory, and the autosavers of some."""

    def __init__(self, queue: CoordinatedClosureQueue, membership: Membership) -> None:
        self._queue = queue
        self._membership = membership
        self._lock = threading.RLock()
        # Both are replaced and never changed, so that they can be read without the lock.
        self.all: dict[str, Checkpointer] = {}
        self._autosavers: dict[str, Autosaver] = {}
        self._observers: list[Callable[[], object]] = []

    def add(
        self,
        directory: str | os.PathLike[str],
        every: int | datetime.timedelta | None,
        keep: int | None,
        options: tf.train.CheckpointOptions | None,
        trackables: dict[str, Any],
    ) -> Checkpointer:
        _check_every(every)
        path = paths.absolute(directory)
        with self._lock:
            checkpointer = Checkpointer(
                path, keep, options, trackables, self._queue, self._membership, self._observers
            )
            self.remove(path)
            self.all = {**self.all, path: checkpointer}
            if every:
                self._autosavers = {
                    **self._autosavers,
                    path: Autosaver(checkpointer, every, self._queue),
                }
        return checkpointer

    def remove(self, directory: str | os.PathLike[str]) -> None:
        path = paths.absolute(directory)
        with self._lock:
            autosaver = self._autosavers.get(path)
            self.all = {key: kept for key, kept in self.all.items() if key != path}
            self._autosavers = {key: kept for key, kept in self._autosavers.items() if key != path}
            if autosaver:
                autosaver.stop()

    @contextlib.contextmanager
    def observed_by(self, observer: Callable[[], object]) -> Iterator[None]:
        """Calls `observer` after each save, while all is still at rest."""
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
        for checkpointer in self.all.values():
            backup_of(checkpointer).expect_new_variables()
            finish_restoring(checkpointer)

    def close(self) -> None:
        for directory in self.all:
            self.remove(directory)


class Autosaver:
    """A thread that saves after every so many closures, or at intervals in which some finished."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        every: int | datetime.timedelta,
        queue: CoordinatedClosureQueue,
    ) -> None:
        self._checkpointer = checkpointer
        self._queue = queue
        self._stopped = threading.Event()
        self._hold: DispatchLimit | None = None
        self._holding = contextlib.ExitStack()
        self._thread = threading.Thread(name="psclient-autosave", daemon=True, target=self._run)
        self._every = every
        self._saved_at = queue.barrier.finished_steps
        if not isinstance(every, datetime.timedelta):
            self._hold = self._holding.enter_context(
                queue.barrier.limit(queue.barrier.finished_steps + every)
            )
        self._thread.start()

    def catch_up(self, deadline: Deadline) -> None:
        """Waits for a save that the closures finished so far have made due."""
        finished = self._queue.barrier.finished_steps
        while self._hold and self._hold.limit <= finished and self._thread.is_alive():
            if deadline.passed():
                raise TimeoutError("Timed out waiting for a checkpoint to be saved.")
            time.sleep(0.005)

    def stop(self) -> None:
        """Returns when any save in progress is complete."""
        self._stopped.set()
        if self._hold:
            self._queue.barrier.move(self._hold, 0)
        self._thread.join()

    def _run(self) -> None:
        queue, every = self._queue, self._every
        with self._holding, contextlib.suppress(RuntimeError):  # the client has closed
            if isinstance(every, datetime.timedelta):
                while not self._stopped.wait(every.total_seconds()):
                    self._save()
            while self._hold and not self._stopped.is_set():
                queue.barrier.wait_for(self._hold)
                self._save()
                queue.barrier.move(self._hold, queue.barrier.finished_steps + every)  # type: ignore[operator]

    def _save(self) -> None:
        if self._queue.barrier.finished_steps == self._saved_at or self._stopped.is_set():
            return
        self._saved_at = self._queue.barrier.finished_steps
        try:
            with own_executor():
                self._checkpointer.save()
        except ParameterServerFailureError:
            pass  # which has been reported
        except Exception as error:
            self._queue.abort(error)  # training on without checkpoints would be a nasty surprise


def _check_every(every: object) -> None:
    is_interval = isinstance(every, datetime.timedelta) and every.total_seconds() > 0
    is_count = units.is_number(every, numbers.Integral) and every > 0  # type: ignore[operator]
    if every is not None and not is_interval and not is_count:
        raise ValueError(
            f"every must be a number of closures or a datetime.timedelta, above 0, not {every!r}."
        )
