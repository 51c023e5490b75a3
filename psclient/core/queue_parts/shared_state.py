"""The state that all parts of the queue share, with its lock and the ways to wait for a change."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.scheduler.idle_workers import IdleWorkers
from psclient.core.scheduler.state import SchedulerState


class SharedState:
    """The queue's `SchedulerState` and its one lock, with the means to wait and to wake threads.

    Every method needs that lock held.

    Attributes:
        scheduler: Every closure that has not settled. Change it only under `lock`.
        closed: Set by the queue's `close`, and never cleared.
        idle_workers: Where workers wait for a call.
        changed: Where every other thread waits. It is notified when closures start or end.
        wake_requests: The workers whose current or next `get_call` must return no call.
    """

    def __init__(self, scheduler: SchedulerState) -> None:
        self.scheduler = scheduler
        self.closed = False
        # Always write `with lock`, never `with changed`. A condition's `__enter__` is Python code,
        # so Ctrl-C can strike after it has taken the lock and before the block has begun. The lock
        # is an RLock because a condition takes only that kind back without a gap for Ctrl-C.
        self.lock = threading.RLock()
        self.idle_workers = IdleWorkers(self.lock)
        self.changed = threading.Condition(self.lock)
        self.wake_requests: set[int] = set()

    @contextlib.contextmanager
    def changing(self) -> Iterator[SchedulerState]:
        """Wraps a change: repairs the state after Ctrl-C, and then notifies those who wait."""
        try:
            yield self.scheduler
        except KeyboardInterrupt:
            self.scheduler.rebuild_queues()
            self.idle_workers.wake_all()
            raise
        finally:
            self.notify_change()

    def check_open(self) -> None:
        """Raises `RuntimeError` if the queue is closed."""
        if self.closed:
            raise closed_error()

    def wait_until(self, condition: Callable[[], bool], deadline: Deadline) -> None:
        """Releases the lock until `condition` holds. Raises `TimeoutError` at the deadline."""
        if not self.changed.wait_for(condition, deadline.remaining()):
            raise TimeoutError(
                f"Timed out with {self.scheduler.queued} closures queued "
                f"and {len(self.scheduler.inflight)} inflight."
            )

    def request_wake(self, worker: int) -> None:
        """Makes the worker's current or next `get_call` return no call."""
        self.wake_requests.add(worker)
        self.idle_workers.wake(worker)

    def wake_workers_with_work(self) -> None:
        """Wakes only the idle workers that are needed.

        Those are the workers that have closures of their own, and one worker from each group that
        can run a shared closure. That one wakes the next, if it leaves any work behind. During a
        streak of short closures it is likely to take them all, so no other is woken before it runs.
        """
        idle, ready = self.idle_workers, self.scheduler.ready
        if idle.by_resources and self.scheduler.steps_allowed:
            while ready.to_wake:
                if ready.has_work_for(worker := ready.to_wake.pop()):
                    idle.wake(worker)
            for resources in [*filter(ready.has_shared_work_for, idle.by_resources)]:
                if not (idle.is_waking(resources) and ready.streak.is_short):
                    idle.wake_one_of(resources)

    def notify_change(self) -> None:
        """Wakes every waiting caller, and the workers that have work."""
        self.changed.notify_all()
        self.wake_workers_with_work()

    def notify_everyone(self) -> None:
        """Wakes every waiting caller and every idle worker."""
        self.idle_workers.wake_all()
        self.changed.notify_all()
