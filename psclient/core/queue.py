"""The thread-safe queue, as the threads that schedule closures and wait for them see it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from psclient.core.closure import Closure
from psclient.core.deadline import Deadline
from psclient.core.dispatcher import Dispatcher
from psclient.core.errors import closed_error
from psclient.core.outcome import Failure
from psclient.core.scheduler.state import DispatchLimit, JoinWait, SchedulerState

# How long `cancel_one` waits to learn whether a dispatched closure finishes after all.
_VERDICT_SECONDS = 0.5


class Cancels(Protocol):
    def start_cancel(self, worker: int | None = None) -> None: ...


class CoordinatedClosureQueue(Dispatcher):
    """Hands closures to workers, and turns the first error into the cancellation of all.

    The first error cancels everything at once. It is then pending, until one call of `put`,
    `wait` or `done` has raised it, which happens only when nothing is inflight any more.

    Args:
        cancellation_manager: Told to stop the calls in progress. It must not block.
        max_queued: How many closures may await dispatch before `put` blocks.
        cancelled_error: Makes the error that a cancelled closure ends with.
        max_attempts: How many workers a closure may lose before it fails.
        tolerate: Is shown each closure's error, under the lock. If it returns true, that error
            fails the closure and its dependants only.
        timeout_error: Makes the error of an attempt that took too long, from a message.
    """

    def __init__(
        self,
        cancellation_manager: Cancels,
        max_queued: int = 1 << 16,
        cancelled_error: Callable[[], BaseException] = concurrent.futures.CancelledError,
        max_attempts: int = 4,
        tolerate: Callable[[BaseException], bool] = lambda error: False,
        timeout_error: Callable[[str], BaseException] = TimeoutError,
    ) -> None:
        schedule = SchedulerState(cancelled_error, cancellation_manager.start_cancel, tolerate)
        super().__init__(schedule, max_attempts, timeout_error)
        self._max_queued = max_queued

    # For the threads that schedule.

    def put(self, closure: Closure) -> None:
        """Adds a closure, blocking while the queue is full.

        With an error pending, cancels the closure, waits until nothing is inflight, and raises.
        If no worker could ever run it, raises `NoMatchingWorkerError` and changes nothing.
        """
        schedule = self._schedule
        with self._lock:
            while schedule.queued >= self._max_queued and not self.closed:
                fallout = self._wait_for_room()
                if fallout:
                    closure.settle(failure=fallout)
                    return self._raise_pending(Deadline(None))
            self._check_open()
            pending = schedule.error
            if not pending:
                schedule.backlog.roster.kinds_for(closure.placement, closure.memory)
            closure.queued_at = time.perf_counter()
            try:
                schedule.add(closure)
                self._rouse()
            except KeyboardInterrupt:
                schedule.rebuild_queues()
                schedule.cancel([closure])
                self._sleepers.wake_all()
                raise
            if pending:
                self._raise_pending(Deadline(None))
            elif schedule.error:  # its own input had failed, or no worker could hold that
                self._progress.notify_all()

    def wait(
        self,
        timeout: float | None = None,
        watch: Callable[[JoinWait], Any] = contextlib.nullcontext,
    ) -> None:
        """Waits for the closures that were put before this call.

        Raises the pending error. If another caller got that first, or the queue was closed, raises
        the error of the closures that were cancelled. A `TimeoutError` changes nothing.

        Args:
            watch: Makes a context to wait in.
        """
        deadline = Deadline(timeout)
        schedule = self._schedule
        with contextlib.ExitStack() as watching, self._lock:
            self._check_open()
            join = schedule.begin_join()
            try:
                watching.enter_context(watch(join))
                self._wait_until(lambda: not join.remaining, deadline)
                self._raise_pending(deadline)
            finally:
                schedule.joins.remove(join)
        if join.loss:
            join.loss.throw()

    def done(self) -> bool:
        """Returns whether every closure has settled, or raises the pending error."""
        with self._lock:
            self._check_open()
            self._raise_pending(Deadline(None))
            return not self._schedule.unsettled

    def cancel_all(self) -> None:
        """Cancels every closure, and waits until none of them runs. This is not an error."""
        schedule = self._schedule
        with self._lock:
            self._check_open()
            self.journal.mark("cancellation", f"cancel_all: {len(schedule.unsettled):,} closures")
            schedule.cancel_all(joins_raise=False)
            self._progress.notify_all()
            doomed = set(schedule.inflight)
            self._wait_until(lambda: doomed.isdisjoint(schedule.inflight), Deadline(None))

    def cancel(self, closures: Sequence[Closure], *, interrupt: bool = True) -> None:
        """Like `cancel_all`, for some closures. Without `interrupt`, running calls finish."""
        with self._lock:
            schedule = self._schedule
            schedule.cancel(closures, interrupt=interrupt)
            self._progress.notify_all()
            self._wait_until(lambda: schedule.inflight.isdisjoint(closures), Deadline(None))

    def cancel_one(self, closure: Closure) -> bool:
        """Returns whether this call decided its outcome. It has settled then, but may still run."""
        with self._lock, self._changing() as schedule:
            if closure.settled or closure.pending_failure:
                return False
            schedule.cancel([closure])
            if closure in schedule.inflight:
                self.journal.mark("cancellation", closure.stats.name, closure.worker)
                slow = any(c.settled and c.worker == closure.worker for c in schedule.inflight)
                self._progress.wait_for(lambda: closure.settled, 0 if slow else _VERDICT_SECONDS)
            if not closure.settled:
                schedule.condemn(closure)
            return closure.failure is not None and closure.failure.cancelled

    def set_priority(self, closure: Closure, priority: float) -> None:
        with self._lock, self._changing() as schedule:
            schedule.set_priority(closure, priority)

    def forgive(self, kind: type[BaseException]) -> None:
        """Clears the pending error if it is of `kind`, because that has been dealt with."""
        schedule = self._schedule
        with self._lock:
            if schedule.error and isinstance(schedule.error.error, kind) and not schedule.inflight:
                schedule.clear_error()
                self._progress.notify_all()

    def close(self, patience: float | None = None) -> None:
        """Cancels every closure and ends every wait. Running calls get `patience` s to stop."""
        schedule = self._schedule
        with self._lock:
            self.closed = True
            schedule.cancel_all(joins_raise=True)
            self._notify_all()
            try:
                self._progress.wait_for(
                    lambda: not schedule.inflight, Deadline(patience).remaining()
                )
            finally:
                schedule.abandon()
                self._notify_all()

    def counts(self) -> tuple[int, int]:
        """How many closures await dispatch, and how many are inflight."""
        with self._lock:
            return self._schedule.queued, len(self._schedule.inflight)

    def tally(self) -> dict[str, int]:
        """How many closures are in each state. Those "waiting" are among the "queued"."""
        with self._lock:
            queued, inflight = self.counts()
            waiting = queued - len(self._schedule.backlog)
            return dict(self._schedule.endings, queued=queued, waiting=waiting, inflight=inflight)

    # For whoever needs the variables to keep still.

    @property
    def finished(self) -> int:
        """How many steps have run to completion so far. An ordinary closure is one step."""
        return self._schedule.finished

    def headroom(self) -> int:
        """How many steps a closure that is inflight may take before it runs into a hold."""
        with self._lock:
            return 1 + self._schedule.headroom // max(1, len(self._schedule.backlog.workers))

    @contextlib.contextmanager
    def hold(self, limit: int) -> Iterator[DispatchLimit]:
        """Stops dispatch when `limit` closures have finished or are inflight."""
        hold = DispatchLimit(limit)
        try:
            with self._lock:
                self._schedule.holds.append(hold)
            yield hold
        finally:
            with self._lock:
                self._schedule.holds.remove(hold)
                self._notify_all()

    def move(self, hold: DispatchLimit, limit: int) -> None:
        with self._lock:
            hold.limit = limit
            self._notify_all()

    def reach(self, hold: DispatchLimit, timeout: float | None = None) -> None:
        """Waits until `hold` has brought everything to rest."""
        schedule = self._schedule

        def at_rest() -> bool:
            return schedule.finished >= hold.limit and not schedule.inflight

        with self._lock:
            self._wait_until(lambda: self.closed or at_rest(), Deadline(timeout))
            self._check_open()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within this, no closure is running."""
        with self.hold(0) as hold:
            self.reach(hold)
            yield

    # The lock is held in all that follows.

    def _wait_for_room(self) -> Failure | None:
        """Returns the cancellation that an error brought meanwhile, whoever raises that error."""
        schedule = self._schedule
        join = schedule.begin_join()
        try:
            self._progress.wait_for(lambda: schedule.queued < self._max_queued or join.loss)
        finally:
            schedule.joins.remove(join)
        return None if self.closed else join.loss

    def _raise_pending(self, deadline: Deadline) -> None:
        schedule = self._schedule
        pending = schedule.error
        if pending:
            self._wait_until(
                lambda: schedule.error is not pending or not schedule.inflight, deadline
            )
            if schedule.error is pending:
                schedule.clear_error()
                self._progress.notify_all()
                pending.throw()

    def _wait_until(self, condition: Callable[[], bool], deadline: Deadline) -> None:
        if not self._progress.wait_for(condition, deadline.remaining()):
            schedule = self._schedule
            raise TimeoutError(
                f"Timed out with {schedule.queued} closures queued "
                f"and {len(schedule.inflight)} inflight."
            )

    def _check_open(self) -> None:
        if self.closed:
            raise closed_error()

    def _notify_all(self) -> None:
        self._sleepers.wake_all()
        self._progress.notify_all()
