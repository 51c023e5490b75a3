"""Saving checkpoints automatically, in a thread."""

from __future__ import annotations

import contextlib
import datetime
import numbers
import threading
import time
from collections.abc import Callable

from psclient import units
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.scheduler.state import DispatchLimit
from psclient.errors import ParameterServerFailureError
from psclient.tfcompat.patches import own_executor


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
        self._thread = threading.Thread(name="psclient-autosave", daemon=True, target=self._run)
        self._every = every
        self._steps_when_saved = queue.barrier.finished_steps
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
        queue, every = self._queue, self._every
        with self._while_running, contextlib.suppress(RuntimeError):  # the client has closed
            if isinstance(every, datetime.timedelta):
                while not self._stopped.wait(every.total_seconds()):
                    self._save_if_changed()
            while self._limit and not self._stopped.is_set():
                queue.barrier.wait_for(self._limit)
                self._save_if_changed()
                queue.barrier.move(self._limit, queue.barrier.finished_steps + every)  # type: ignore[operator]

    def _save_if_changed(self) -> None:
        if self._queue.barrier.finished_steps == self._steps_when_saved or self._stopped.is_set():
            return
        self._steps_when_saved = self._queue.barrier.finished_steps
        try:
            with own_executor():
                self._save()
        except ParameterServerFailureError:
            pass  # which has been reported
        except Exception as error:
            self._queue.abort(error)  # so that training does not go on with no checkpoints


def check_every(every: object) -> None:
    """Raises unless `every` is something that `Client.checkpoint` takes."""
    is_interval = isinstance(every, datetime.timedelta) and every.total_seconds() > 0
    is_count = units.is_number(every, numbers.Integral) and every > 0  # type: ignore[operator]
    if every is not None and not is_interval and not is_count:
        raise ValueError(
            f"every must be a number of closures or a datetime.timedelta, above 0, not {every!r}."
        )
