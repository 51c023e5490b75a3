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
    """One caller's wait for the closures that were scheduled before it began."""

    horizon: int
    remaining: int
    loss: Failure | None  # set if an error, or closing, cancelled some of them


@dataclass(eq=False)
class DispatchLimit:
    """Lets closures be dispatched only until `limit` of them, in all, have finished."""

    limit: int


class SchedulerState:
    """Moves closures from phase to phase. `CoordinatedClosureQueue` adds the lock and the waiting.

    Args:
        cancelled_error: Makes the error that a cancelled closure ends with.
        interrupt: Asks all workers, or the one that it is given, to stop the call in progress.
        tolerate: Is shown each closure's error, and says whether the others may carry on.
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
        self.unsettled: dict[Closure, None] = {}  # an ordered set
        self.backlog = ReadyQueues()
        self.inflight: set[Closure] = set()
        self.joins: list[JoinWait] = []
        self.holds: list[DispatchLimit] = []
        self.finished = 0  # steps
        self.endings = {"finished": 0, "failed": 0, "cancelled": 0}  # closures
        self.error: Failure | None = None  # the first error, until somebody has raised it
        self._fallout: Failure | None = None  # what that error cancels closures with

    @property
    def queued(self) -> int:
        return len(self.unsettled) - len(self.inflight)

    @property
    def headroom(self) -> int:
        """How many more steps the holds let begin."""
        if not self.holds:
            return 1 << 31
        return max(0, min(hold.limit for hold in self.holds) - self.finished - len(self.inflight))

    def has_work_for(self, worker: int | None) -> bool:
        return bool(self.headroom) and self.backlog.has_work_for(worker)

    def add(self, closure: Closure) -> None:
        closure.number = next(self._numbers)
        self.unsettled[closure] = None
        if self.error:
            self._settle(closure, failure=self._fallout)
        elif closure.inputs:
            self._await_inputs(closure)
        else:
            self._enqueue(closure)

    def set_priority(self, closure: Closure, priority: float) -> None:
        if closure.phase in (Phase.WAITING, Phase.QUEUED):
            closure.priority = priority
            self._place_again([closure])

    def detach(self, worker: int) -> None:
        self._place_again(self.backlog.detach(worker))

    def declare(self, worker: int, has: ResourceAmounts) -> None:
        if self.backlog.roster.members.get(worker) != has:
            self._after_change(worker, self.backlog.roster.declare(worker, has))
            self.backlog.store((), worker)

    def retire(self, worker: int, why: str) -> None:
        """Fails the closures that only this worker could have run."""
        self.detach(worker)
        self._after_change(worker, self.backlog.roster.retire(worker, why))

    def take(self, worker: int | None, share: int) -> list[Closure]:
        """Makes the closures of the next call inflight. There must be work for `worker`."""
        call = self.backlog.take(worker, min(share, self.headroom))
        self.inflight.update(call)
        for closure in call:
            closure.phase, closure.worker = Phase.INFLIGHT, worker
            closure.attempts += 1
        return call

    def advance(self, closure: Closure, steps: int) -> None:
        """Credits a job of many steps with some. Progress clears its record of losses."""
        self.finished += steps
        if steps:
            closure.losses = 0

    def finish(self, closure: Closure, result: Any, steps: int) -> None:
        self._land(closure)
        self.finished += steps
        self._settle(closure, result)

    def fail(self, closure: Closure, error: BaseException) -> None:
        """Ends a closure with its error, which is reported unless it was cancelled already."""
        self._land(closure)
        self._reject(closure, Failure.of(error))

    def put_back(self, closure: Closure, *, started: bool) -> None:
        self._land(closure)
        if not started:
            closure.attempts -= 1
            closure.worker = None
        if closure.pending_failure:
            self._settle(closure, failure=closure.pending_failure)
        else:
            self._enqueue(closure)

    def lose(self, call: Sequence[Closure], how: str, max_attempts: int) -> None:
        """Requeues a call whose worker was lost. Only a closure that ran alone can be to blame."""
        for closure in call:
            closure.losses += 1
            if len(call) == 1 and closure.losses >= max_attempts and not closure.pending_failure:
                message = f"This closure lost {closure.losses} workers. The last time, {how}."
                self.fail(closure, WorkerLostError(message))
            else:
                self.put_back(closure, started=True)

    def abort(self, failure: Failure) -> None:
        """Keeps `failure` if it is the first, and cancels everything because of it."""
        if not self.error:
            self.error = failure
            self._fallout = self.cancel_all(failure.error, joins_raise=True)

    def cancel_all(self, cause: BaseException | None = None, *, joins_raise: bool) -> Failure:
        """Settles what has not been dispatched, and dooms and interrupts what has."""
        cancellation = self._cancellation(cause)
        for join in self.joins:
            if joins_raise and join.remaining:
                join.loss = cancellation
        self._cancel(list(self.unsettled), cancellation)
        self._interrupt()
        return cancellation

    def cancel(self, closures: Sequence[Closure], *, interrupt: bool = True) -> None:
        """Like `cancel_all`, for some closures. Their dependants go too."""
        self._cancel(closures, self._cancellation(None))
        for closure in closures:
            if interrupt and closure in self.inflight:
                self._interrupt(closure.worker)

    def condemn(self, closure: Closure) -> None:
        """Settles a doomed closure now, whatever its call goes on to do. It stays inflight."""
        assert closure.pending_failure
        closure.settle(failure=closure.pending_failure)
        dependants, closure.dependants = closure.dependants or [], None
        self._fail_dependants(closure.pending_failure, dependants)

    def expire(self, closure: Closure, error: BaseException) -> None:
        """Fails a running closure now, and has its call stopped."""
        closure.pending_failure = failure = Failure.of(error)
        self.condemn(closure)
        self._interrupt(closure.worker)
        self._report(closure, failure)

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
        except KeyboardInterrupt:  # which may have stopped the loop anywhere
            self.rebuild_queues()
            raise

    def rebuild_queues(self) -> None:
        """Puts every queued closure in its line afresh, and passes on failures that got stuck."""
        queued = [closure for closure in self.unsettled if closure.phase is Phase.QUEUED]
        self.backlog.clear()
        for closure in queued:
            closure.line = closure.ticket = None
        self._place_again(queued)
        for closure in list(self.unsettled):
            if closure.phase is Phase.WAITING:
                for failure in filter(None, [source.failure for source in closure.inputs]):
                    self._settle(closure, failure=_inherited(failure))

    def abandon(self) -> None:
        """Gives up on the doomed closures whose calls have not stopped."""
        for closure in list(self.inflight):
            self.put_back(closure, started=True)

    def begin_join(self) -> JoinWait:
        join = JoinWait(next(self._numbers), len(self.unsettled), self._fallout)
        self.joins.append(join)
        return join

    def clear_error(self) -> None:
        self.error = self._fallout = None

    def _await_inputs(self, closure: Closure) -> None:
        failures = [source.failure for source in closure.inputs if source.failure]
        if failures:
            return self._reject(closure, _inherited(min(failures, key=lambda f: f.cancelled)))
        closure.phase = Phase.WAITING
        for source in closure.inputs:
            if not source.settled:
                source.dependants = source.dependants or []
                source.dependants.append(closure)
                closure.missing += 1
        if not closure.missing:
            self._release(closure)

    def _release(self, closure: Closure) -> None:
        closure.size += closure.late_size() if closure.late_size else 0
        self._enqueue(closure)

    def _enqueue(self, closure: Closure) -> None:
        closure.phase = Phase.QUEUED
        try:
            self.backlog.add(closure)
        except Exception as error:  # no worker can run it, or there is a fault in the policy
            self._reject(closure, Failure.of(error))

    def _place_again(self, closures: Sequence[Closure]) -> None:
        for closure in closures:
            if closure.phase is Phase.QUEUED:  # the failure of one may have ended the others
                self.backlog.remove(closure)
                self._enqueue(closure)

    def _after_change(self, worker: int, of_kinds: bool) -> None:
        if of_kinds:
            self.rebuild_queues()
        else:
            self._place_again(sorted(self.backlog.waiting_for(worker), key=lambda c: c.number))

    def _reject(self, closure: Closure, failure: Failure) -> None:
        self._settle(closure, failure=failure)
        if not closure.pending_failure and not failure.cancelled:
            self._report(closure, failure)

    def _report(self, closure: Closure, failure: Failure) -> None:
        if not self._tolerate(failure.error):
            self.abort(failure)
            for join in self.joins:
                if closure.number < join.horizon:
                    join.loss = self._fallout

    def _land(self, closure: Closure) -> None:
        if closure not in self.inflight:
            raise AssertionError("This closure is not inflight.")
        self.inflight.remove(closure)

    def _settle(self, closure: Closure, result: Any = None, failure: Failure | None = None) -> None:
        """Publishes an outcome and passes it on to the closures that wait for it."""
        if closure.settled:  # it was condemned
            failure = closure.failure
        if failure is None:
            for dependant in self._publish(closure, result, None):
                dependant.missing -= 1
                if not dependant.missing and dependant.phase is Phase.WAITING:
                    self._release(dependant)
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
        self.backlog.remove(closure)
        closure.settle(result, failure)
        closure.phase = Phase.SETTLED
        del self.unsettled[closure]
        self.endings[
            "finished" if not failure else "cancelled" if failure.cancelled else "failed"
        ] += 1
        for join in self.joins:
            join.remaining -= closure.number < join.horizon
        dependants = closure.dependants or []
        # A value that the user keeps must not keep its arguments alive.
        closure.work = closure.dependants = closure.fusion_key = closure.late_size = None
        closure.inputs = closure.cached_values = ()
        return dependants

    def validate(self) -> None:
        """Checks every invariant. Tests call it after each transition."""
        self.backlog.validate()
        phases = [closure.phase for closure in self.unsettled]
        assert phases.count(Phase.QUEUED) == len(self.backlog)
        assert phases.count(Phase.INFLIGHT) == len(self.inflight)
        assert all(closure.phase is Phase.INFLIGHT for closure in self.inflight)
        for closure in self.unsettled:
            assert closure.phase is not Phase.NEW
            assert not closure.settled or (closure.pending_failure and closure in self.inflight)
            assert not any(source.failure for source in closure.inputs)
            assert closure.missing == sum(not source.settled for source in closure.inputs)
            assert (closure.phase is Phase.WAITING) == (closure.missing > 0)
        for join in self.joins:
            assert join.remaining == sum(c.number < join.horizon for c in self.unsettled)
        if self.error:
            assert not self.queued and all(closure.pending_failure for closure in self.inflight)


def _inherited(failure: Failure) -> Failure:
    """How a closure ends when one of its inputs has ended with `failure`."""
    return failure if failure.cancelled else Failure.of(input_error(failure.error))
