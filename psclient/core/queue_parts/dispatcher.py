"""The part of the queue that worker threads use to take calls and report on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from psclient.core.closure import Closure, Phase
from psclient.core.deadline import Deadline
from psclient.core.journal import Journal
from psclient.core.outcome import CallReport, Failure
from psclient.core.placement import NO_RESOURCES
from psclient.core.queue_parts.shared_state import SharedState


class Dispatcher:
    """Hands calls to workers and takes their reports. It is `queue.dispatcher`.

    A worker calls `attach` once, then `get_call` and `report` in turn, and `detach` at the end.

    Args:
        journal: Where the errors of lost and late calls are recorded.
        max_attempts: How many workers a closure may lose before it fails.
        timeout_error: Makes the error of an attempt that took too long, from a message.
    """

    def __init__(
        self,
        shared: SharedState,
        journal: Journal,
        max_attempts: int,
        timeout_error: Callable[[str], BaseException],
    ) -> None:
        self._journal = journal
        self._max_attempts = max_attempts
        self._shared = shared
        self._scheduler = shared.scheduler
        self._lock = shared.lock
        self._timeout_error = timeout_error

    @property
    def queued(self) -> int:
        """How many closures await dispatch. It takes no lock, so it may be a moment out of date."""
        return self._scheduler.queued

    def attach(self, worker: int) -> None:
        """Lets `worker` take calls. If it was not declared, it is declared with no resources."""
        with self._lock, self._shared.changing() as scheduler:
            scheduler.ready.attach(worker)
            if worker not in scheduler.ready.declared.resources:
                scheduler.declare(worker, NO_RESOURCES)

    def detach(self, worker: int) -> None:
        """Gives `worker` no more calls. Closures that only preferred it go to other workers."""
        with self._lock, self._shared.changing() as scheduler:
            scheduler.detach(worker)
            self._shared.idle_workers.wake(worker)

    def get_call(
        self, worker: int, timeout: float | None = None, stopped: Callable[[], bool] = bool
    ) -> list[Closure]:
        """Waits for the closures of the worker's next call, and makes them inflight.

        The list is empty after the timeout, after `workers.wake`, and once the worker is detached
        or the queue is closed.

        Args:
            stopped: Says whether the calling thread has been told to stop. Its index cannot say
                so, because a new thread may have attached that index again.
        """
        shared, attached = self._shared, self._scheduler.ready.attached

        def give_up() -> bool:
            return (
                shared.closed
                or worker in shared.wake_requests
                or worker not in attached
                or stopped()
            )

        with self._lock:
            call = self._take_call(worker, timeout, give_up)
            if not stopped():
                shared.wake_requests.discard(worker)
            return call

    def report(self, call: Sequence[Closure], report: CallReport) -> None:
        """Ends a call: settles the closures that ended, and queues the others again.

        A closure that never started is not charged an attempt.
        """
        shared, scheduler = self._shared, self._scheduler
        with self._lock:
            if shared.closed and call[0].phase is Phase.SETTLED:
                return  # `close` stopped waiting for this call, and settled its closures
            if cache := scheduler.ready.attached.get(call[0].worker):  # type: ignore[arg-type]
                cache.reserved_bytes = 0
            scheduler.ready.streak.note_call(call[0].stats, len(report.results), report.seconds)
            scheduler.add_steps(call[0], report.steps or 0)
            for closure, result in zip(call, report.results, strict=False):
                scheduler.finish(closure, result, steps=int(report.steps is None))
            rest = list(call[len(report.results) :])
            if report.lost:
                worker = call[0].worker
                if error := scheduler.put_back_lost(rest, report.lost, self._max_attempts):
                    self._journal.note_error(call[0].stats.name, error, worker)
                rest = []
            elif rest and report.error is not None:
                scheduler.fail(rest.pop(0), report.error)
            elif rest and (report.interrupted or report.has_more_steps):
                if report.has_more_steps:
                    rest[0].placement = rest[0].placement._replace(prefer=rest[0].worker)
                scheduler.put_back(rest.pop(0), started=True)
            for closure in rest:
                scheduler.put_back(closure, started=False)
            shared.notify_change()

    def expire(self, closure: Closure, attempt: int) -> None:
        """Fails a closure whose timeout has passed, unless that attempt is over."""
        with self._lock, self._shared.changing() as scheduler:
            if (
                closure in scheduler.inflight
                and closure.attempts == attempt
                and not closure.pending_failure
            ):
                message = f"This closure was still running after timeout={closure.timeout} s."
                error = self._timeout_error(message)
                self._journal.note_error(closure.stats.name, error, closure.worker)
                scheduler.expire(closure, error)

    def abort_after_bug(self, worker: int, error: BaseException) -> None:
        """Reports an error that the queue's own code raised on a worker's thread.

        It also repairs the state and fails that worker's closures, so that nobody waits for ever.
        """
        with self._lock, self._shared.changing() as scheduler:
            scheduler.rebuild_queues()
            scheduler.abort(Failure.of(error))
            for closure in [each for each in scheduler.inflight if each.worker == worker]:
                scheduler.fail(closure, error)

    def _take_call(
        self, worker: int, timeout: float | None, give_up: Callable[[], bool]
    ) -> list[Closure]:
        """Waits for work and takes it. Every closure becomes inflight here, under the lock."""
        shared, scheduler, ready = self._shared, self._scheduler, self._scheduler.ready
        deadline, call = Deadline(timeout), []
        while not give_up():
            if scheduler.has_work_for(worker):
                call = scheduler.take(worker)
                break
            if deadline.passed():
                break
            shared.wake_workers_with_work()  # it may have been woken for another worker's closure
            if scheduler.dispatch_limits:
                ready.to_wake.add(worker)  # a limit may be holding back a closure for it alone
            shared.idle_workers.sleep(worker, ready.worker_resources(worker), deadline.remaining())
        shared.notify_change()
        return call
