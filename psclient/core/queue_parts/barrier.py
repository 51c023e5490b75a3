"""The part of the queue that stops dispatch, so that variables do not change during a save."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from psclient.core.deadline import Deadline
from psclient.core.queue_parts.shared_state import SharedState
from psclient.core.scheduler.state import DispatchLimit


class DispatchBarrier:
    """Stops dispatch at a chosen count of finished steps. It is `queue.barrier`.

    Several dispatch limits may be in force at once, and the lowest one applies. For example:

        with barrier.limit(barrier.finished_steps + 100) as limit:
            barrier.wait_for(limit)
            save()  # no closure is running
    """

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._scheduler = shared.scheduler
        self._lock = shared.lock

    @property
    def finished_steps(self) -> int:
        """How many steps have finished since the queue was made. Most closures are one step."""
        return self._scheduler.finished_steps

    @property
    def limits(self) -> tuple[DispatchLimit, ...]:
        """The dispatch limits that are in force now."""
        return tuple(self._scheduler.dispatch_limits)

    def steps_allowed(self) -> int:
        """Returns how many steps one inflight closure may take, as its share of what is left."""
        with self._lock:
            return 1 + self._scheduler.steps_allowed // max(1, len(self._scheduler.ready.attached))

    @contextlib.contextmanager
    def limit(self, steps: int) -> Iterator[DispatchLimit]:
        """Within this block, dispatch stops once `steps` steps have finished or are inflight."""
        limit = DispatchLimit(steps)
        try:
            with self._lock:
                self._scheduler.dispatch_limits.append(limit)
            yield limit
        finally:
            with self._lock:
                self._scheduler.dispatch_limits.remove(limit)
                self._shared.notify_everyone()

    def move(self, limit: DispatchLimit, steps: int) -> None:
        """Raises or lowers a limit that is in force."""
        with self._lock:
            limit.limit = steps
            self._shared.notify_everyone()

    def wait_for(self, limit: DispatchLimit, timeout: float | None = None) -> None:
        """Waits until the limit has been reached and no closure is inflight.

        Raises `TimeoutError` after `timeout` seconds, and `RuntimeError` if the queue is closed.
        """
        shared, scheduler = self._shared, self._scheduler

        def reached() -> bool:
            return scheduler.finished_steps >= limit.limit and not scheduler.inflight

        with self._lock:
            shared.wait_until(lambda: shared.closed or reached(), Deadline(timeout))
            shared.check_open()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the running closures to end, and starts no others within this block."""
        with self.limit(0) as limit:
            self.wait_for(limit)
            yield
