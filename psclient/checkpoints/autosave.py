"""Saving checkpoints automatically: in a thread, and once more when the job ends normally."""

from __future__ import annotations

import contextlib
import datetime
import numbers
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from psclient import background, units
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.scheduler.state import DispatchLimit
from psclient.errors import ParameterServerFailureError
from psclient.tfcompat.patches import own_executor
from psclient.timings import TIMINGS

SAVE_ERRORS = tf.errors.OpError, OSError, RuntimeError, ValueError
DEFAULT_INCREMENTS = datetime.timedelta(minutes=1)
MOST_PAUSED_SHARE = 0.02
"""That interval grows if pauses would take more of the time, as large ordinary variables do."""


class Autosaver:
    """A thread that saves after every so many closures, or at intervals with some change.

    It only marks each moment. Another thread writes that, so the next save can begin on time.

    Args:
        begin: Marks a moment, and returns what writes it, unless there is nothing to save.
        version: Returns a value that changes with the state.
        least_seconds: Returns a time that the next interval is stretched to, if it is shorter.
    """

    def __init__(
        self,
        begin: Callable[[], Callable[[], object] | None],
        every: int | datetime.timedelta,
        queue: CoordinatedClosureQueue,
        version: Callable[[], object],
        least_seconds: Callable[[], float] = lambda: 0,
    ) -> None:
        self._begin = begin
        self._queue = queue
        self._least_seconds = least_seconds
        self._stopped = threading.Event()
        self._limit: DispatchLimit | None = None  # set if it saves by a count of closures
        self._while_running = contextlib.ExitStack()
        self._thread = background.thread("autosave", self._run)
        self._writers: list[threading.Thread] = []
        self._every = every
        self._version, self._tried_at = version, version()
        if not isinstance(every, datetime.timedelta):
            self._limit = self._while_running.enter_context(
                queue.barrier.limit(queue.barrier.finished_steps + every)
            )
        self._thread.start()

    def catch_up(self, deadline: Deadline, *, until_whole: bool) -> None:
        """Waits for the moment of a save that the closures finished so far have made due."""
        if not (limit := self._limit):
            return
        finished = self._queue.barrier.finished_steps
        _wait(lambda: limit.limit <= finished and self._thread.is_alive(), deadline)
        for writer in self._writers if until_whole else ():
            _wait(writer.is_alive, deadline)

    def cancel(self) -> None:
        """Has it begin no further save."""
        self._stopped.set()
        if self._limit:
            self._queue.barrier.move(self._limit, 0)

    def join(self) -> None:
        """Returns, after `cancel`, when the saves that it has begun are complete."""
        self._thread.join()
        for writer in self._writers:
            writer.join()

    def _run(self) -> None:
        with self._while_running, background.reporting_errors():
            try:
                self._save_until_stopped()
            except RuntimeError:
                if not self._queue.closed:
                    raise

    def _save_until_stopped(self) -> None:
        barrier, every = self._queue.barrier, self._every
        if isinstance(every, datetime.timedelta):
            seconds = every.total_seconds()
            while not self._stopped.wait(Deadline(max(seconds, self._least_seconds())).remaining()):
                self._save_if_changed()
            return
        while self._limit and not self._stopped.is_set():
            barrier.wait_for(self._limit)
            self._save_if_changed()
            barrier.move(self._limit, barrier.finished_steps + every)

    def _save_if_changed(self) -> None:
        if (version := self._version()) == self._tried_at or self._stopped.is_set():
            return
        self._tried_at = version
        if finish := self._attempt(self._begin):
            writer = background.thread("autosave-write", self._attempt, finish)
            try:
                writer.start()
            except RuntimeError:  # Python 3.12 starts no thread once the main one has ended
                self._attempt(finish)
            else:
                self._writers = [*filter(threading.Thread.is_alive, self._writers), writer]

    def _attempt(self, phase: Callable[[], Any]) -> Any:
        try:
            with own_executor():
                return phase()
        except ParameterServerFailureError:
            return None  # it has been reported
        except Exception as error:
            self._queue.abort(error)  # so that training does not go on with no checkpoints


def _wait(is_busy: Callable[[], bool], deadline: Deadline) -> None:
    while is_busy():
        if deadline.passed():
            raise TimeoutError("Timed out waiting for a checkpoint to be saved.")
        time.sleep(0.005)


def check_interval(
    name: str, value: Any, also: str = "", unit: str = "closures"
) -> int | datetime.timedelta | None:
    """Returns how often something is to be saved, or raises `ValueError`."""
    is_interval = isinstance(value, datetime.timedelta) and value.total_seconds() > 0
    is_count = units.is_number(value, numbers.Integral) and value > 0
    if value is not None and not is_interval and not is_count:
        raise ValueError(
            f"{name} must be a number of {unit} or a datetime.timedelta, above 0{also}, not "
            f"{value!r}."
        )
    return int(value) if is_count else value


@contextlib.contextmanager
def ending_all_calls(queue: CoordinatedClosureQueue) -> Iterator[None]:
    """Cancels the calls that do not end soon, and starts no others until the end of the block."""
    with queue.barrier.limit(0) as limit:
        with contextlib.suppress(RuntimeError):  # another thread has closed the queue
            with contextlib.suppress(TimeoutError):
                queue.barrier.wait_for(limit, TIMINGS.last_calls)
            queue.cancel_all()
        yield


def pending_error(queue: CoordinatedClosureQueue) -> list[BaseException]:
    try:
        queue.done()
    except Exception as error:
        return [error]
    return []
