"""The half of the queue that workers use."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from psclient.core.cached_values import CachedValue
from psclient.core.call_report import CallReport
from psclient.core.closure import Closure, Phase
from psclient.core.deadline import Deadline
from psclient.core.journal import Journal
from psclient.core.outcome import Failure
from psclient.core.placement import NOTHING, Placement, ResourceAmounts
from psclient.core.scheduler.idle_workers import IdleWorkers
from psclient.core.scheduler.state import SchedulerState


class Dispatcher:
    """Puts a `SchedulerState` behind a lock, hands out its calls, and wakes workers for them.

    Attributes:
        dropped: Blobs that nobody can use any more. Any thread may append, under any lock.
    """

    def __init__(
        self,
        schedule: SchedulerState,
        max_attempts: int,
        timeout_error: Callable[[str], BaseException],
    ) -> None:
        self._schedule = schedule
        self._timeout_error = timeout_error
        self.journal = Journal()
        self.dropped: collections.deque[CachedValue] = collections.deque()
        self.max_attempts = max_attempts
        self.closed = False
        self._woken: set[int | None] = set()
        # Entered directly, never through a condition: Ctrl-C cannot split the lock's own
        # `__enter__` from the `with` block, as it can one that is written in Python. And it is an
        # RLock because a condition takes only that kind back in a way that Ctrl-C cannot interrupt.
        self._lock = threading.RLock()
        self._sleepers = IdleWorkers(self._lock)  # workers wait here
        self._progress = threading.Condition(self._lock)  # and everybody else here

    @property
    def depth(self) -> int:
        """How many closures await dispatch. It takes no lock, so it may be a moment out of date."""
        return self._schedule.queued

    def abort(self, error: BaseException) -> None:
        """Treats `error`, which belongs to no closure, as it would a closure's."""
        with self._lock:
            self._schedule.abort(Failure.of(error))
            self._progress.notify_all()

    # For whoever knows the cluster.

    def declare(self, worker: int, has: ResourceAmounts) -> None:
        """Makes `worker` one that closures may wait for, even while it is not attached."""
        with self._lock, self._changing() as schedule:
            schedule.declare(worker, has)
            self._sleepers.wake(worker)

    def retire(self, worker: int, why: str) -> None:
        """Undoes `declare`, and fails the closures that no other worker could run."""
        with self._lock, self._changing() as schedule:
            schedule.retire(worker, why)
            self._sleepers.wake(worker)

    def store(self, cached_values: Collection[CachedValue], worker: int) -> None:
        """Has `worker` keep copies. Raises `NoMatchingWorkerError` if it never could."""
        with self._lock:
            backlog = self._schedule.backlog
            backlog.roster.kinds_for(
                Placement(worker), sum(cached.size for cached in cached_values)
            )
            backlog.store(cached_values, worker)
            self.wake(worker)

    def tick(self) -> None:
        """Call four times a second. Lets preferences lapse, and frees the copies of dead blobs."""
        with self._lock, self._changing() as schedule:
            schedule.backlog.tick()
            while self.dropped:
                cached = self.dropped.popleft()
                for worker in list(cached.holders):
                    schedule.backlog.workers[worker].drop([cached])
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

    def held_by(self, worker: int) -> set[CachedValue]:
        """The blobs that `worker` should have copies of."""
        with self._lock:
            holdings = self._schedule.backlog.workers.get(worker)
            return set(holdings.cached_values if holdings else ())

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
            if (
                closure in schedule.inflight
                and closure.attempts == attempt
                and not closure.pending_failure
            ):
                message = f"This closure was still running after timeout={closure.timeout} s."
                error = self._timeout_error(message)
                self.journal.note_error(closure.stats.name, error, closure.worker)
                schedule.expire(closure, error)

    def mark_finished(self, closure: Closure, result: Any = None) -> None:
        self.report([closure], CallReport([result]))

    def mark_failed(self, closure: Closure, error: BaseException) -> None:
        """The first error is kept for a caller to raise. A later one stays on its closure."""
        self.report([closure], CallReport(error=error))

    def put_back(self, closure: Closure) -> None:
        """Requeues a closure past any capacity, or cancels it if that is due."""
        self.report([closure], CallReport(interrupted=True))

    def report(self, call: Sequence[Closure], report: CallReport) -> None:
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
            schedule.rebuild_queues()
            schedule.abort(Failure.of(error))
            for closure in [each for each in schedule.inflight if each.worker == worker]:
                schedule.fail(closure, error)

    # The lock is held in all that follows.

    @contextlib.contextmanager
    def _changing(self) -> Iterator[SchedulerState]:
        try:
            yield self._schedule
        except KeyboardInterrupt:
            self._schedule.rebuild_queues()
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
