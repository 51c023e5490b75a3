"""The state of every unsettled closure, as a plain object with no threads, clock or I/O."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from psclient.core.closure import Closure, Phase
from psclient.core.errors import WorkerLostError, input_error
from psclient.core.outcome import Failure
from psclient.core.placement import ResourceAmounts
from psclient.core.scheduler.ready_queues import ReadyQueues


@dataclass(eq=False)
class JoinWait:
    """One caller's wait for the closures that were scheduled before the wait began.

    Attributes:
        cutoff: It waits for the closures whose `number` is below this.
        remaining: How many of those have not settled.
        cancellation: Set if an error, or closing the queue, has cancelled any of them.
    """

    cutoff: int
    remaining: int
    cancellation: Failure | None


@dataclass(eq=False)
class DispatchLimit:
    """Stops dispatch once `limit` steps in all have finished or are inflight."""

    limit: int


class SchedulerState:
    """Holds every unsettled closure, and decides when each runs, fails or is cancelled.

    The queue adds the lock and the waiting.

    Args:
        cancelled_error: Makes the error that a cancelled closure ends with.
        interrupt: Asks all workers, or the one that it is given, to stop the call in progress.
        tolerate: Is shown each closure's error, and says whether the others may carry on.

    Attributes:
        unsettled: Every closure that is `WAITING`, `QUEUED` or `INFLIGHT`, in order of arrival.
        ready: Exactly the `QUEUED` closures, and the workers that they wait for.
        inflight: Exactly the `INFLIGHT` closures.
        joins: The waits in progress. `begin_join` adds one, and the caller removes it.
        dispatch_limits: The limits in force. The lowest applies.
        finished_steps: How many steps have finished. It never goes down.
        outcome_counts: How many closures have finished, failed and been cancelled.
        error: The pending error, from `abort` until `clear_error`. While it is set, nothing is
            queued, each inflight closure has a `pending_failure`, and new closures are cancelled.
    """

    def __init__(
        self,
        cancelled_error: Callable[[], BaseException],
        interrupt: Callable[..., object],
        tolerate: Callable[[BaseException], bool],
    ) -> None:
        self._tolerate = tolerate
        self._cancelled_error = cancelled_error
        self._interrupt = interrupt
        self._numbers = itertools.count()
        self.unsettled: dict[Closure, None] = {}
        self.ready = ReadyQueues()
        self.inflight: set[Closure] = set()
        self.joins: list[JoinWait] = []
        self.dispatch_limits: list[DispatchLimit] = []
        self.finished_steps = 0
        self.outcome_counts = {"finished": 0, "failed": 0, "cancelled": 0}
        self.error: Failure | None = None
        self._error_cancellation: Failure | None = None  # set and cleared with `error`

    @property
    def queued(self) -> int:
        """How many closures await dispatch, including those that wait for their inputs."""
        return len(self.unsettled) - len(self.inflight)

    @property
    def steps_allowed(self) -> int:
        """How many more steps may begin before the lowest dispatch limit is reached."""
        if not self.dispatch_limits:
            return 1 << 31
        lowest = min(each.limit for each in self.dispatch_limits)
        return max(0, lowest - self.finished_steps - len(self.inflight))

    def has_work_for(self, worker: int) -> bool:
        return bool(self.steps_allowed) and self.ready.has_work_for(worker)

    def add(self, closure: Closure) -> None:
        """Accepts a new closure. It is cancelled at once if an error is pending."""
        if not self.unsettled:
            self.ready.streak.end()
        closure.number = next(self._numbers)
        self.unsettled[closure] = None
        if self.error:
            self._settle(closure, failure=self._error_cancellation)
        elif closure.inputs:
            self._await_inputs(closure)
        else:
            self._enqueue(closure)

    def set_priority(self, closure: Closure, priority: float) -> None:
        if closure.phase in (Phase.WAITING, Phase.QUEUED):
            closure.priority = priority
            self._place_again([closure])

    def detach(self, worker: int) -> None:
        """Stops giving calls to a worker, and finds new places for the closures that prefer it."""
        self._place_again(self.ready.detach(worker))

    def declare(self, worker: int, resources: ResourceAmounts) -> None:
        """Records a worker's resources, and places again the closures that this affects."""
        if self.ready.declared.resources.get(worker) != resources:
            self._after_worker_change(worker, self.ready.declared.declare(worker, resources))
            self.ready.store((), worker)

    def retire(self, worker: int, why: str) -> None:
        """Removes a worker, and fails the closures that only it could have run."""
        self.detach(worker)
        self._after_worker_change(worker, self.ready.declared.retire(worker, why))

    def take(self, worker: int) -> list[Closure]:
        """Makes the closures of the next call inflight. There must be work for `worker`."""
        call = self.ready.take(worker, self.steps_allowed)
        self.inflight.update(call)
        for closure in call:
            closure.phase, closure.worker = Phase.INFLIGHT, worker
            closure.attempts += 1
        return call

    def add_steps(self, closure: Closure, steps: int) -> None:
        """Counts finished steps of a closure that has many. Progress resets `workers_lost`."""
        self.finished_steps += steps
        if steps:
            closure.workers_lost = 0

    def finish(self, closure: Closure, result: Any, steps: int) -> None:
        """Settles an inflight closure with its result, and counts `steps` as finished."""
        self._end_attempt(closure)
        self.finished_steps += steps
        self._settle(closure, result)

    def fail(self, closure: Closure, error: BaseException) -> None:
        """Ends a closure with its error, which is reported unless it was cancelled already."""
        self._end_attempt(closure)
        self._settle_and_report(closure, Failure.of(error))

    def put_back(self, closure: Closure, *, started: bool) -> None:
        """Queues an inflight closure again, or settles it if it has a `pending_failure`."""
        self._end_attempt(closure)
        if not started:
            closure.attempts -= 1
            closure.worker = None
        if closure.pending_failure:
            self._settle(closure, failure=closure.pending_failure)
        else:
            self._enqueue(closure)

    def put_back_lost(
        self, call: Sequence[Closure], how: str, max_attempts: int
    ) -> WorkerLostError | None:
        """Queues again the closures of a call whose worker was lost.

        A closure fails instead once it has lost `max_attempts` workers, but only if it ran alone.
        In a fused call nobody knows which closure was the cause. Returns the error if one failed.
        """
        error = None
        for closure in call:
            closure.workers_lost += 1
            if (
                len(call) == 1
                and closure.workers_lost >= max_attempts
                and not closure.pending_failure
            ):
                message = f"This closure lost {closure.workers_lost} workers. The last time, {how}."
                self.fail(closure, error := WorkerLostError(message))
            else:
                self.put_back(closure, started=True)
        return error

    def abort(self, failure: Failure) -> None:
        """Makes `failure` the pending error and cancels every closure, unless one is pending."""
        if not self.error:
            self.error = failure
            self._error_cancellation = self.cancel_all(failure.error, joins_raise=True)

    def cancel_all(self, cause: BaseException | None = None, *, joins_raise: bool) -> Failure:
        """Cancels every closure, and returns the failure that they end with.

        Those that are inflight only get a `pending_failure`, and their calls are asked to stop.

        Args:
            joins_raise: Whether the waits in progress raise that failure, or return normally.
        """
        cancellation = self._cancellation(cause)
        for join in self.joins:
            if joins_raise and join.remaining:
                join.cancellation = cancellation
        self._cancel(list(self.unsettled), cancellation)
        self._interrupt()
        return cancellation

    def cancel(self, closures: Sequence[Closure], *, interrupt: bool = True) -> None:
        """Like `cancel_all`, for some closures. Their dependants go too."""
        self._cancel(closures, self._cancellation(None))
        for closure in closures:
            if interrupt and closure in self.inflight:
                self._interrupt(closure.worker)

    def settle_early(self, closure: Closure) -> None:
        """Settles a closure with its `pending_failure`. It stays inflight until its call ends."""
        assert closure.pending_failure
        closure.settle(failure=closure.pending_failure)
        dependants, closure.dependants = closure.dependants or [], None
        self._fail_dependants(closure.pending_failure, dependants)

    def expire(self, closure: Closure, error: BaseException) -> None:
        """Fails a running closure now, and has its call stopped."""
        closure.pending_failure = failure = Failure.of(error)
        self.settle_early(closure)
        self._interrupt(closure.worker)
        self._report_error(closure, failure)

    def _cancellation(self, cause: BaseException | None) -> Failure:
        error = self._cancelled_error()
        error.__cause__ = cause
        return Failure.of(error, cancelled=True)

    def _cancel(self, closures: Sequence[Closure], cancellation: Failure) -> None:
        try:
            for closure in closures:
                if closure in self.inflight:
                    closure.pending_failure = closure.pending_failure or cancellation
                elif closure in self.unsettled:
                    self._settle(closure, failure=cancellation)
        except KeyboardInterrupt:  # it may have left a closure half removed
            self.rebuild_queues()
            raise

    def rebuild_queues(self) -> None:
        """Puts every queued closure in its heap again, and fails those with a failed input.

        This repairs the state after Ctrl-C or a bug has stopped a change halfway.
        """
        queued = [closure for closure in self.unsettled if closure.phase is Phase.QUEUED]
        self.ready.clear()
        for closure in queued:
            closure.heap = closure.heap_entry = None
        self._place_again(queued)
        for closure in list(self.unsettled):
            if closure.phase is Phase.WAITING:
                for failure in filter(None, [source.failure for source in closure.inputs]):
                    self._settle(closure, failure=_inherited(failure))

    def abandon_inflight(self) -> None:
        """Settles the cancelled closures whose calls have not stopped, as closing must."""
        for closure in list(self.inflight):
            self.put_back(closure, started=True)

    def begin_join(self) -> JoinWait:
        """Starts a wait for all closures that are unsettled now."""
        join = JoinWait(next(self._numbers), len(self.unsettled), self._error_cancellation)
        self.joins.append(join)
        return join

    def clear_error(self) -> None:
        self.error = self._error_cancellation = None

    def _await_inputs(self, closure: Closure) -> None:
        failures = [source.failure for source in closure.inputs if source.failure]
        if failures:
            return self._settle_and_report(
                closure, _inherited(min(failures, key=lambda f: f.cancelled))
            )
        closure.phase = Phase.WAITING
        for source in closure.inputs:
            if not source.settled:
                source.dependants = source.dependants or []
                source.dependants.append(closure)
                closure.unsettled_inputs += 1
        if not closure.unsettled_inputs:
            self._enqueue_with_inputs(closure)

    def _enqueue_with_inputs(self, closure: Closure) -> None:
        closure.size += closure.late_size() if closure.late_size else 0
        self._enqueue(closure)

    def _enqueue(self, closure: Closure) -> None:
        closure.phase = Phase.QUEUED
        try:
            self.ready.add(closure)
        except Exception as error:  # no worker can run it, or placement has a bug
            self._settle_and_report(closure, Failure.of(error))

    def _place_again(self, closures: Sequence[Closure]) -> None:
        for closure in closures:
            if closure.phase is Phase.QUEUED:  # an earlier one's failure may have cancelled it
                self.ready.remove(closure)
                self._enqueue(closure)

    def _after_worker_change(self, worker: int, groups_changed: bool) -> None:
        if groups_changed:
            self.rebuild_queues()
        else:
            self._place_again(sorted(self.ready.waiting_for(worker), key=lambda c: c.number))

    def _settle_and_report(self, closure: Closure, failure: Failure) -> None:
        """Fails a closure, and reports the error unless the closure had been cancelled."""
        self._settle(closure, failure=failure)
        if not closure.pending_failure and not failure.cancelled:
            self._report_error(closure, failure)

    def _report_error(self, closure: Closure, failure: Failure) -> None:
        """Cancels everything because of a closure's error, unless that error is tolerated."""
        if not self._tolerate(failure.error):
            self.abort(failure)
            for join in self.joins:
                if closure.number < join.cutoff:
                    join.cancellation = self._error_cancellation

    def _end_attempt(self, closure: Closure) -> None:
        if closure not in self.inflight:
            raise AssertionError(f"{closure!r} is not inflight, so its call cannot be reported.")
        self.inflight.remove(closure)

    def _settle(self, closure: Closure, result: Any = None, failure: Failure | None = None) -> None:
        """Publishes an outcome and passes it on to the closures that wait for it."""
        if closure.settled:  # by `settle_early`
            failure = closure.failure
        if failure is None:
            for dependant in self._publish(closure, result, None):
                dependant.unsettled_inputs -= 1
                if not dependant.unsettled_inputs and dependant.phase is Phase.WAITING:
                    self._enqueue_with_inputs(dependant)
            return
        self._fail_dependants(failure, self._publish(closure, None, failure))

    def _fail_dependants(self, failure: Failure, dependants: list[Closure]) -> None:
        # A loop, since a chain of dependants can be far longer than the recursion limit.
        inherited = _inherited(failure) if dependants else None
        while dependants:
            dependant = dependants.pop()
            dependants += self._publish(dependant, None, inherited)

    def _publish(self, closure: Closure, result: Any, failure: Failure | None) -> list[Closure]:
        """Settles one closure, unless it has settled, and returns its dependants."""
        if closure.phase is Phase.SETTLED:
            return []
        if closure.heap:
            self.ready.remove(closure)
        closure.settle(result, failure)
        closure.phase = Phase.SETTLED
        del self.unsettled[closure]
        self.outcome_counts[
            "finished" if not failure else "cancelled" if failure.cancelled else "failed"
        ] += 1
        for join in self.joins:
            join.remaining -= closure.number < join.cutoff
        dependants = closure.dependants or []
        # A value that the user keeps must not keep its arguments alive.
        closure.work = closure.dependants = closure.fusion_key = closure.late_size = None
        closure.inputs = closure.cached_values = ()
        return dependants


def _inherited(failure: Failure) -> Failure:
    """Returns the failure of a closure whose input has ended with `failure`."""
    return failure if failure.cancelled else Failure.of(input_error(failure.error))
