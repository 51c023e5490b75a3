"""The thread-safe queue of closures, which callers fill and wait on and workers empty."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from psclient.core.callbacks import THREAD_ROLE, refuse_on_worker_thread
from psclient.core.cancellation import CancellationManager
from psclient.core.closure import Closure
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.journal import Journal
from psclient.core.outcome import Failure
from psclient.core.queue_parts.barrier import DispatchBarrier
from psclient.core.queue_parts.dispatcher import Dispatcher
from psclient.core.queue_parts.shared_state import SharedState
from psclient.core.queue_parts.worker_registry import WorkerRegistry
from psclient.core.scheduler.state import JoinWait, SchedulerState
from psclient.timings import TIMINGS


class CoordinatedClosureQueue:
    """Hands closures to workers, and turns the first error into the cancellation of all.

    Its own methods are for the threads that submit closures and wait for them. Every other user has
    a part of its own, listed under Attributes. All parts share one lock, and are thread-safe.

    The first error cancels every closure at once. That error is then *pending* until one call of
    `put`, `wait` or `done` has raised it, which happens only when nothing is inflight any more. A
    call from a callback or a plain callable raises it too, but leaves it pending.

    Args:
        cancellation_manager: Told to stop the calls in progress. It must not block.
        max_queued: How many closures may await dispatch before `put` blocks.
        cancelled_error: Makes the error that a cancelled closure ends with.
        max_attempts: How many workers a closure may lose before it fails.
        tolerate: Is shown each closure's error, under the lock. If it returns true, that error
            fails the closure and its dependants only.
        timeout_error: Makes the error of an attempt that took too long, from a message.

    Attributes:
        journal: Where calls, errors and cancellations are recorded. It needs no lock.
        dispatcher: The part for worker threads, which take calls and report on them.
        workers: The part for declaring workers and managing the values that they cache.
        barrier: The part for stopping dispatch, as a checkpoint needs to.
        cancellations: How often `cancel_all` has been called.
    """

    def __init__(
        self,
        cancellation_manager: CancellationManager,
        max_queued: int = 1 << 16,
        cancelled_error: Callable[[], BaseException] = concurrent.futures.CancelledError,
        max_attempts: int = 4,
        tolerate: Callable[[BaseException], bool] = lambda error: False,
        timeout_error: Callable[[str], BaseException] = TimeoutError,
    ) -> None:
        self._scheduler = SchedulerState(
            cancelled_error, cancellation_manager.start_cancel, tolerate
        )
        self._shared = SharedState(self._scheduler)
        self._lock = self._shared.lock
        self._max_queued = max_queued
        self.cancellation_manager = cancellation_manager
        self.max_attempts = max_attempts
        self.journal = Journal()
        self.cancellations = 0
        self.dispatcher = Dispatcher(self._shared, self.journal, max_attempts, timeout_error)
        self.workers = WorkerRegistry(self._shared)
        self.barrier = DispatchBarrier(self._shared)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._shared.closed

    def put(self, closure: Closure) -> None:
        """Adds a closure, blocking while the queue is full.

        With an error pending, cancels the closure, waits until nothing is inflight, and raises.
        If no worker could ever run it, raises `NoMatchingWorkerError` and changes nothing.
        """
        shared, scheduler = self._shared, self._scheduler
        with self._lock:
            while scheduler.queued >= self._max_queued and not shared.closed:
                cancellation = self._wait_for_room()
                if cancellation:
                    closure.settle(failure=cancellation)
                    return self._raise_pending(Deadline(None))
            if shared.closed:
                raise closed_error()
            pending = scheduler.error
            if not pending:
                scheduler.ready.declared.eligible_resources(closure.placement, closure.memory)
            closure.queued_at = time.perf_counter()
            try:
                scheduler.add(closure)
                shared.wake_workers_with_work()
            except KeyboardInterrupt:
                scheduler.rebuild_queues()
                scheduler.cancel([closure])
                shared.idle_workers.wake_all()
                raise
            if pending:
                self._raise_pending(Deadline(None))
            elif scheduler.error:  # an input had failed, or is too large for any worker
                shared.changed.notify_all()

    def wait(
        self,
        timeout: float | None = None,
        watch: Callable[[JoinWait], Any] = contextlib.nullcontext,
    ) -> None:
        """Waits for the closures that were put before this call.

        Raises the pending error. If another caller has raised that already, or the queue closes
        meanwhile, raises the error of the cancelled closures. A `TimeoutError` changes nothing.

        Args:
            timeout: The most seconds to wait, or `None` for no limit.
            watch: Makes a context manager that is open during the wait, such as a progress bar.
        """
        refuse_on_worker_thread("join")
        deadline = Deadline(timeout)
        scheduler = self._scheduler
        with contextlib.ExitStack() as watching, self._lock:
            self._shared.check_open()
            join = scheduler.begin_join()
            try:
                watching.enter_context(watch(join))
                self._shared.wait_until(lambda: not join.remaining, deadline)
                self._raise_pending(deadline)
            finally:
                scheduler.joins.remove(join)
        if join.cancellation:
            join.cancellation.throw()

    def done(self) -> bool:
        """Returns whether every closure has settled, or raises the pending error."""
        with self._lock:
            self._shared.check_open()
            self._raise_pending(Deadline(None))
            return not self._scheduler.unsettled

    def cancel_all(self) -> None:
        """Cancels every closure, and waits until none of them runs. This is not an error."""
        refuse_on_worker_thread("cancel_all")
        scheduler = self._scheduler
        with self._lock:
            self._shared.check_open()
            self.journal.note_event(
                "cancellation", f"cancel_all: {len(scheduler.unsettled):,} closures"
            )
            self.cancellations += 1
            scheduler.cancel_all(joins_raise=False)
            self._shared.changed.notify_all()
            running = set(scheduler.inflight)
            self._shared.wait_until(lambda: running.isdisjoint(scheduler.inflight), Deadline(None))

    def cancel(self, closures: Sequence[Closure], *, interrupt: bool = True) -> None:
        """Cancels some closures and their dependants, and waits until none of them runs.

        Args:
            interrupt: Whether to stop their running calls. If false, those calls finish.
        """
        with self._lock:
            scheduler = self._scheduler
            scheduler.cancel(closures, interrupt=interrupt)
            self._shared.changed.notify_all()
            self._shared.wait_until(lambda: scheduler.inflight.isdisjoint(closures), Deadline(None))

    def cancel_one(self, closure: Closure) -> bool:
        """Cancels one closure, and returns whether it ended as cancelled because of this.

        A running closure gets a moment to stop or to finish. After that it settles as cancelled,
        although its call may still be running.
        """
        with self._lock, self._shared.changing() as scheduler:
            if closure.settled or closure.pending_failure:
                return False
            scheduler.cancel([closure])
            if closure in scheduler.inflight:
                self.journal.note_event("cancellation", closure.stats.name, closure.worker)
                # If an earlier cancelled call still runs there, this one will not stop soon either.
                slow = any(c.settled and c.worker == closure.worker for c in scheduler.inflight)
                self._shared.changed.wait_for(
                    lambda: closure.settled, 0 if slow else TIMINGS.cancel_wait
                )
            if not closure.settled:
                scheduler.settle_early(closure)
            return closure.failure is not None and closure.failure.cancelled

    def set_priority(self, closure: Closure, priority: float) -> None:
        """Changes the priority of a closure that has not been dispatched."""
        with self._lock, self._shared.changing() as scheduler:
            scheduler.set_priority(closure, priority)

    def abort(self, error: BaseException) -> None:
        """Reports an error that belongs to no closure. Like a closure's, it cancels them all.

        It does nothing if an error is pending already.
        """
        with self._lock:
            self._scheduler.abort(Failure.of(error))
            self._shared.changed.notify_all()

    def clear_error(self, error_type: type[BaseException]) -> None:
        """Forgets a pending error of this type, once its cause has been dealt with.

        It does nothing while any closure is inflight.
        """
        scheduler = self._scheduler
        with self._lock:
            if (
                scheduler.error
                and isinstance(scheduler.error.error, error_type)
                and not scheduler.inflight
            ):
                scheduler.clear_error()
                self._shared.changed.notify_all()

    def close(self, patience: float | None = None) -> None:
        """Cancels every closure and ends every wait. Running calls get `patience` s to stop."""
        scheduler = self._scheduler
        with self._lock:
            self._shared.closed = True
            scheduler.cancel_all(joins_raise=True)
            self._shared.notify_everyone()
            try:
                self._shared.changed.wait_for(
                    lambda: not scheduler.inflight, Deadline(patience).remaining()
                )
            finally:
                scheduler.abandon_inflight()
                self._shared.notify_everyone()

    def counts(self) -> tuple[int, int]:
        """Returns how many closures await dispatch, and how many are inflight."""
        with self._lock:
            return self._scheduler.queued, len(self._scheduler.inflight)

    def counts_by_state(self) -> dict[str, int]:
        """Returns how many closures are in each state. "queued" includes those "waiting"."""
        with self._lock:
            queued, inflight = self.counts()
            waiting = queued - len(self._scheduler.ready)
            return dict(
                self._scheduler.outcome_counts, queued=queued, waiting=waiting, inflight=inflight
            )

    # The methods below need the lock held.

    def _wait_for_room(self) -> Failure | None:
        """Waits until the queue is not full. If an error comes first, returns its cancellation."""
        scheduler = self._scheduler
        join = scheduler.begin_join()
        try:
            self._shared.changed.wait_for(
                lambda: scheduler.queued < self._max_queued or join.cancellation
            )
        finally:
            scheduler.joins.remove(join)
        return None if self.closed else join.cancellation

    def _raise_pending(self, deadline: Deadline) -> None:
        """Raises the pending error once nothing is inflight, unless another thread does first."""
        scheduler = self._scheduler
        pending = scheduler.error
        if pending and THREAD_ROLE.is_worker:  # its own closure is inflight, so it cannot wait
            pending.throw()
        if pending:
            self._shared.wait_until(
                lambda: scheduler.error is not pending or not scheduler.inflight, deadline
            )
            if scheduler.error is pending:
                if not THREAD_ROLE.in_callback:
                    scheduler.clear_error()
                    self._shared.changed.notify_all()
                pending.throw()
