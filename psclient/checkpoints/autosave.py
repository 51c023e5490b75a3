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


class Autosaver:
    """A thread that saves after every so many closures, or at intervals in which some finished."""

    def __init__(
        self,
        save: Callable[[], object],
        every: int | datetime.timedelta,
        queue: CoordinatedClosureQueue,
    ) -> None:
        self._save = save
        self._queue = queue
        self._stopped = threading.Event()
        self._limit: DispatchLimit | None = None  # set if it saves by a count of closures
        self._while_running = contextlib.ExitStack()
        self._thread = background.thread("autosave", self._run)
        self._every = every
        self._steps_when_tried = queue.barrier.finished_steps
        if not isinstance(every, datetime.timedelta):
            self._limit = self._while_running.enter_context(
                queue.barrier.limit(queue.barrier.finished_steps + every)
            )
        self._thread.start()

    def catch_up(self, deadline: Deadline) -> None:
        """Waits for a save that the closures finished so far have made due."""
        finished = self._queue.barrier.finished_steps
        while self._limit and self._limit.limit <= finished and self._thread.is_alive():
            if deadline.passed():
                raise TimeoutError("Timed out waiting for a checkpoint to be saved.")
            time.sleep(0.005)

    def stop(self) -> None:
        """Returns when any save in progress is complete."""
        self._stopped.set()
        if self._limit:
            self._queue.barrier.move(self._limit, 0)
        self._thread.join()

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
            while not self._stopped.wait(Deadline(every.total_seconds()).remaining()):
                self._save_if_changed()
            return
        while self._limit and not self._stopped.is_set():
            barrier.wait_for(self._limit)
            self._save_if_changed()
            barrier.move(self._limit, barrier.finished_steps + every)

    def _save_if_changed(self) -> None:
        finished = self._queue.barrier.finished_steps
        if finished == self._steps_when_tried or self._stopped.is_set():
            return
        self._steps_when_tried = finished
        try:
            with own_executor():
                self._save()
        except ParameterServerFailureError:
            pass  # which has been reported
        except Exception as error:
            self._queue.abort(error)  # so that training does not go on with no checkpoints


def check_every(every: Any) -> int | datetime.timedelta | None:
    """Returns the `every` of `Client.checkpoint` as a Python value, or raises `ValueError`."""
    is_interval = isinstance(every, datetime.timedelta) and every.total_seconds() > 0
    is_count = units.is_number(every, numbers.Integral) and every > 0
    if every is not None and not is_interval and not is_count:
        raise ValueError(
            f"every must be a number of closures or a datetime.timedelta, above 0, not {every!r}."
        )
    return int(every) if is_count else every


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
