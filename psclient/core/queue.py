"""The thread-safe queue between the threads that schedule closures and those that run them."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

from psclient.core.closure import Closure, Phase
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.holdings import Blob
from psclient.core.journal import Journal
from psclient.core.outcome import Failure
from psclient.core.placement import NOTHING, Amounts, Placement
from psclient.core.report import Report
from psclient.core.schedule import Hold, Join, Schedule
from psclient.core.sleepers import Sleepers

# How long `cancel_one` waits to learn whether a dispatched closure finishes after all.
_VERDICT_SECONDS = 0.5


class Cancels(Protocol):
    def start_cancel(self, worker: int | None = None) -> None: ...


class CoordinatedClosureQueue:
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

    Attributes:
        dropped: Blobs that nobody can use any more. Any thread may append, under any lock.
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
        self._schedule = Schedule(cancelled_error, cancellation_manager.start_cancel, tolerate)
        self._timeout_error = timeout_error
        self.journal = Journal()
        self.dropped: collections.deque[Blob] = collections.deque()
        self._max_queued = max_queued
        self.max_attempts = max_attempts
        self.closed = False
        self._woken: set[int | None] = set()
        # Entered directly, never through a condition: Ctrl-C cannot split the lock's own
        # `__enter__` from the `with` block, as it can one that is written in Python. And it is an
        # RLock because a condition takes only that kind back in a way that Ctrl-C cannot interrupt.
        self._lock = threading.RLock()
        self._sleepers = Sleepers(self._lock)  # workers wait here
        self._progress = threading.Condition(self._lock)  # and everybody else here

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
                schedule.mend()
                schedule.cancel([closure])
                self._sleepers.wake_all()
                raise
            if pending:
                self._raise_pending(Deadline(None))
            elif schedule.error:  # its own input had failed, or no worker could hold that
                self._progress.notify_all()

    def wait(
        self, timeout: float | None = None, watch: Callable[[Join], Any] = contextlib.nullcontext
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
            if closure.settled or closure.doom:
                return False
            schedule.cancel([closure])
            if closure in schedule.inflight:
                self.journal.mark("cancellation", closure.meter.name, closure.worker)
                slow = any(c.settled and c.worker == closure.worker for c in schedule.inflight)
                self._progress.wait_for(lambda: closure.settled, 0 if slow else _VERDICT_SECONDS)
            if not closure.settled:
                schedule.condemn(closure)
            return closure.failure is not None and closure.failure.cancelled

    def set_priority(self, closure: Closure, priority: float) -> None:
        with self._lock, self._changing() as schedule:
            schedule.set_priority(closure, priority)

    def store(self, blobs: Collection[Blob], worker: int) -> None:
        """Has `worker` keep copies. Raises `NoMatchingWorkerError` if it never could."""
        with self._lock:
            backlog = self._schedule.backlog
            backlog.roster.kinds_for(Placement(worker), sum(blob.size for blob in blobs))
            backlog.store(blobs, worker)
            self.wake(worker)

    def abort(self, error: BaseException) -> None:
        """Treats `error`, which belongs to no closure, as it would a closure's."""
        with self._lock:
            self._schedule.abort(Failure.of(error))
            self._progress.notify_all()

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

    @property
    def depth(self) -> int:
        """Like the first of `counts`, without the lock, and so perhaps a moment out of date."""
        return self._schedule.queued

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
    def hold(self, limit: int) -> Iterator[Hold]:
        """Stops dispatch when `limit` closures have finished or are inflight."""
        hold = Hold(limit)
        try:
            with self._lock:
                self._schedule.holds.append(hold)
            yield hold
        finally:
            with self._lock:
                self._schedule.holds.remove(hold)
                self._notify_all()

    def move(self, hold: Hold, limit: int) -> None:
        with self._lock:
            hold.limit = limit
            self._notify_all()

    def reach(self, hold: Hold, timeout: float | None = None) -> None:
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

    # For whoever knows the cluster.

    def declare(self, worker: int, has: Amounts) -> None:
        """Makes `worker` one that closures may wait for, even while it is not attached."""
        with self._lock, self._changing() as schedule:
            schedule.declare(worker, has)
            self._sleepers.wake(worker)

    def retire(self, worker: int, why: str) -> None:
        """Undoes `declare`, and fails the closures that no other worker could run."""
        with self._lock, self._changing() as schedule:
            schedule.retire(worker, why)
            self._sleepers.wake(worker)

    def tick(self) -> None:
        """Call four times a second. Lets preferences lapse, and frees the copies of dead blobs."""
        with self._lock, self._changing() as schedule:
            schedule.backlog.tick()
            while self.dropped:
                blob = self.dropped.popleft()
                for worker in list(blob.holders):
                    schedule.backlog.workers[worker].drop([blob])
                    self.wake(worker)

    def memory_used(self, worker: int) -> int:
        with self._lock:
            holdings = self._schedule.backlog.workers.get(worker)
            return int(holdings.held + holdings.reserved) if holdings else 0

    # For the workers.

    def attach(self, worker: int) -> None:
        """Counts `worker` among those that share the backlog."""
        with self._lock, self._changing() as schedule:
            schedule.backlog.attach(worker)
            if worker not in schedule.backlog.roster.members:
                schedule.declare(worker, NOTHING)

    def detach(self, worker: int) -> None:
        """Gives `worker` nothing more. What merely preferred it goes to any other."""
        with self._lock, self._changing() as schedule:
            schedule.detach(worker)
            self._sleepers.wake(worker)

    def wake(self, worker: int) -> None:
        """Makes the worker's current or next `get_call` return empty-handed."""
        with self._lock:
            self._woken.add(worker)
            self._sleepers.wake(worker)

    def held_by(self, worker: int) -> set[Blob]:
        """The blobs that `worker` should have copies of."""
        with self._lock:
            holdings = self._schedule.backlog.workers.get(worker)
            return set(holdings.blobs if holdings else ())

    def get(self, timeout: float | None = None) -> Closure | None:
        """Makes the next closure inflight. Returns `None` on timeout, and once closed."""
        with self._lock:
            ready = self._await_work(None, timeout, lambda: self.closed)
            call = self._schedule.take(None, share=1) if ready else [None]
            self._announce()
            return call[0]

    def get_call(
        self, worker: int, timeout: float | None = None, retired: Callable[[], bool] = bool
    ) -> list[Closure]:
        """Like `get`, but for an attached worker, and with the closures that fuse with the next.

        Args:
            retired: Whether the caller has stopped. Its index may have a successor already.
        """
        schedule, backlog = self._schedule, self._schedule.backlog

        def dismissed() -> bool:
            return (
                self.closed or worker in self._woken or worker not in backlog.workers or retired()
            )

        with self._lock:
            call = []
            if self._await_work(worker, timeout, dismissed):
                call = schedule.take(worker, len(backlog) // len(backlog.workers))
            if not retired():
                self._woken.discard(worker)
            self._announce()
            return call

    def expire(self, closure: Closure, attempt: int) -> None:
        """Fails a closure whose timeout has passed, unless that attempt is over."""
        with self._lock, self._changing() as schedule:
            if closure in schedule.inflight and closure.attempts == attempt and not closure.doom:
                message = f"This closure was still running after timeout={closure.timeout} s."
                error = self._timeout_error(message)
                self.journal.note_error(closure.meter.name, error, closure.worker)
                schedule.expire(closure, error)

    def mark_finished(self, closure: Closure, result: Any = None) -> None:
        self.report([closure], Report([result]))

    def mark_failed(self, closure: Closure, error: BaseException) -> None:
        """The first error is kept for a caller to raise. A later one stays on its closure."""
        self.report([closure], Report(error=error))

    def put_back(self, closure: Closure) -> None:
        """Requeues a closure past any capacity, or cancels it if that is due."""
        self.report([closure], Report(interrupted=True))

    def report(self, call: Sequence[Closure], report: Report) -> None:
        """Ends a call, in one step. Members that never started go back, with no attempt charged."""
        schedule = self._schedule
        with self._lock:
            if self.closed and call[0].phase is Phase.SETTLED:
                return  # `close` ran out of patience with this call
            if holdings := schedule.backlog.workers.get(call[0].worker):  # type: ignore[arg-type]
                holdings.reserved = 0
            schedule.advance(call[0], report.steps or 0)
            for closure, result in zip(call, report.results, strict=False):
                schedule.finish(closure, result, steps=int(report.steps is None))
            rest = list(call[len(report.results) :])
            if report.lost:
                schedule.lose(rest, report.lost, self.max_attempts)
                rest = []
            elif rest and report.error is not None:
                schedule.fail(rest.pop(0), report.error)
            elif rest and (report.interrupted or report.more):
                if report.more:
                    rest[0].placement = rest[0].placement._replace(prefer=rest[0].worker)
                schedule.put_back(rest.pop(0), started=True)
            for closure in rest:
                schedule.put_back(closure, started=False)
            self._announce()

    def salvage(self, worker: int, error: BaseException) -> None:
        """After a fault in the queue's own code: makes it pending, and strands no closure."""
        with self._lock, self._changing() as schedule:
            schedule.mend()
            schedule.abort(Failure.of(error))
            for closure in [each for each in schedule.inflight if each.worker == worker]:
                schedule.fail(closure, error)

    # The lock is held in all that follows.

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Schedule]:
        try:
            yield self._schedule
        except KeyboardInterrupt:
            self._schedule.mend()
            self._sleepers.wake_all()
            raise
        finally:
            self._announce()

    def _await_work(
        self, worker: int | None, timeout: float | None, dismissed: Callable[[], bool]
    ) -> bool:
        deadline, backlog = Deadline(timeout), self._schedule.backlog
        while not dismissed():
            if self._schedule.has_work_for(worker):
                return True
            if deadline.passed():
                break
            self._rouse()  # in case it was woken for work that has turned out to be another's
            if worker is not None and self._schedule.holds:
                backlog.called.add(worker)  # what a hold keeps from it may be for it alone
            self._sleepers.sleep(worker, backlog.kind_of(worker), deadline.remaining())
        return False

    def _rouse(self) -> None:
        """Wakes those that have work of their own, and one for shared work, who wakes the next."""
        sleepers, backlog = self._sleepers, self._schedule.backlog
        if sleepers.by_kind and self._schedule.headroom:
            while backlog.called:
                if backlog.has_work_for(worker := backlog.called.pop()):
                    sleepers.wake(worker)
            for kind in [*filter(backlog.is_open_to, sleepers.by_kind)]:
                sleepers.wake_one_of(kind)

    def _announce(self) -> None:
        self._progress.notify_all()
        self._rouse()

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
