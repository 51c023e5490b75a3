"""The state of every unsettled closure, as a plain object with no threads, clock or I/O."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from psclient.core.backlog import Backlog
from psclient.core.closure import Closure, Phase
from psclient.core.errors import WorkerLostError, input_error
from psclient.core.outcome import Failure


@dataclass(eq=False)
class Join:
    """One caller's wait for the closures that were scheduled before it began."""

    horizon: int
    remaining: int
    loss: Failure | None  # set if an error, or closing, cancelled some of them


@dataclass(eq=False)
class Hold:
    """Lets closures be dispatched only until `limit` of them, in all, have finished."""

    limit: int


class Schedule:
    """Moves closures from phase to phase. `CoordinatedClosureQueue` adds the lock and the waiting.

    Args:
        cancelled_error: Makes the error that a cancelled closure ends with.
        interrupt: Asks the workers to stop the calls that they are running.
    """

    def __init__(
        self, cancelled_error: Callable[[], BaseException], interrupt: Callable[[], object]
    ) -> None:
        self._cancelled_error = cancelled_error
        self._interrupt = interrupt
        self._numbers = itertools.count()
        self.unsettled: dict[Closure, None] = {}  # an ordered set
        self.backlog = Backlog()
        self.inflight: set[Closure] = set()
        self.joins: list[Join] = []
        self.holds: list[Hold] = []
        self.finished = 0
        self.error: Failure | None = None  # the first error, until somebody has raised it
        self._fallout: Failure | None = None  # what that error cancels closures with

    @property
    def queued(self) -> int:
        return len(self.unsettled) - len(self.inflight)

    @property
    def dispatchable(self) -> int:
        """How many closures may be dispatched now."""
        begun = self.finished + len(self.inflight)
        return max(0, min([len(self.backlog), *(hold.limit - begun for hold in self.holds)]))

    def add(self, closure: Closure) -> None:
        closure.number = next(self._numbers)
        self.unsettled[closure] = None
        if self.error:
            self._settle(closure, failure=self._fallout)
        elif closure.inputs:
            self._await_inputs(closure)
        else:
            self._enqueue(closure)

    def take(self, worker: int | None, share: int) -> list[Closure]:
        """Makes the closures of the next call inflight. One must be dispatchable."""
        call = self.backlog.take(min(share, self.dispatchable))
        self.inflight.update(call)
        for closure in call:
            closure.phase, closure.worker = Phase.INFLIGHT, worker
            closure.attempts += 1
        return call

    def finish(self, closure: Closure, result: Any) -> None:
        self._land(closure)
        self.finished += 1
        self._settle(closure, result)

    def fail(self, closure: Closure, error: BaseException) -> None:
        """Ends a closure with its error, which is reported unless it was cancelled already."""
        self._land(closure)
        failure = Failure.of(error)
        self._settle(closure, failure=failure)
        if not closure.doom:
            self.abort(failure)

    def put_back(self, closure: Closure, *, started: bool) -> None:
        self._land(closure)
        if not started:
            closure.attempts -= 1
            closure.worker = None
        if closure.doom:
            self._settle(closure, failure=closure.doom)
        else:
            self._enqueue(closure)

    def lose(self, call: Sequence[Closure], how: str, max_attempts: int) -> None:
        """Requeues a call whose worker was lost. Only a closure that ran alone can be to blame."""
        for closure in call:
            closure.losses += 1
            if len(call) == 1 and closure.losses >= max_attempts and not closure.doom:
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
        error = self._cancelled_error()
        error.__cause__ = cause
        cancellation = Failure.of(error, cancelled=True)
        for join in self.joins:
            if joins_raise and join.remaining:
                join.loss = cancellation
        for closure in self.inflight:
            closure.doom = closure.doom or cancellation
        self._interrupt()
        self.backlog.clear()
        for closure in list(self.unsettled):
            if closure not in self.inflight:
                self._settle(closure, failure=cancellation)
        return cancellation

    def abandon(self) -> None:
        """Gives up on the doomed closures whose calls have not stopped."""
        for closure in list(self.inflight):
            self.put_back(closure, started=True)

    def begin_join(self) -> Join:
        join = Join(next(self._numbers), len(self.unsettled), self._fallout)
        self.joins.append(join)
        return join

    def clear_error(self) -> None:
        self.error = self._fallout = None

    def _await_inputs(self, closure: Closure) -> None:
        failures = [source.failure for source in closure.inputs if source.failure]
        if failures:
            failure = _inherited(min(failures, key=lambda failure: failure.cancelled))
            self._settle(closure, failure=failure)
            if not failure.cancelled:
                self.abort(failure)
            return
        closure.phase = Phase.WAITING
        for source in closure.inputs:
            if not source.settled:
                source.dependants = source.dependants or []
                source.dependants.append(closure)
                closure.missing += 1
        if not closure.missing:
            self._release(closure)

    def _release(self, closure: Closure) -> None:
        closure.size += sum(source.meter.result_bytes for source in closure.inputs)
        self._enqueue(closure)

    def _enqueue(self, closure: Closure) -> None:
        closure.phase = Phase.QUEUED
        self.backlog.add(closure)

    def _land(self, closure: Closure) -> None:
        if closure not in self.inflight:
            raise AssertionError("This closure is not inflight.")
        self.inflight.remove(closure)

    def _settle(self, closure: Closure, result: Any = None, failure: Failure | None = None) -> None:
        """Publishes an outcome and passes it on to the closures that wait for it."""
        if failure is None:
            for dependant in self._publish(closure, result, None):
                dependant.missing -= 1
                if not dependant.missing and dependant.phase is Phase.WAITING:
                    self._release(dependant)
            return
        # A loop, since a chain of dependants can be far longer than the recursion limit.
        heirs = self._publish(closure, None, failure)
        inherited = _inherited(failure) if heirs else None
        while heirs:
            heir = heirs.pop()
            heirs += self._publish(heir, None, inherited)

    def _publish(self, closure: Closure, result: Any, failure: Failure | None) -> list[Closure]:
        """Settles one closure, unless it has settled, and returns its dependants."""
        if closure.phase is Phase.SETTLED:
            return []
        closure.phase = Phase.SETTLED
        del self.unsettled[closure]
        for join in self.joins:
            join.remaining -= closure.number < join.horizon
        dependants = closure.dependants or []
        # A value that the user keeps must not keep its arguments alive.
        closure.work, closure.inputs, closure.dependants, closure.kin = None, (), None, None
        closure.settle(result, failure)
        return dependants

    def validate(self) -> None:
        """Checks every invariant. Tests call it after each transition."""
        phases = [closure.phase for closure in self.unsettled]
        assert phases.count(Phase.QUEUED) == len(self.backlog)
        assert phases.count(Phase.INFLIGHT) == len(self.inflight)
        assert all(closure.phase is Phase.INFLIGHT for closure in self.inflight)
        for closure in self.unsettled:
            assert not closure.settled and closure.phase is not Phase.NEW
            assert not any(source.failure for source in closure.inputs)
            assert closure.missing == sum(not source.settled for source in closure.inputs)
            assert (closure.phase is Phase.WAITING) == (closure.missing > 0)
        for join in self.joins:
            assert join.remaining == sum(c.number < join.horizon for c in self.unsettled)
        if self.error:
            assert not self.queued and all(closure.doom for closure in self.inflight)


def _inherited(failure: Failure) -> Failure:
    """How a closure ends when one of its inputs has ended with `failure`."""
    return failure if failure.cancelled else Failure.of(input_error(failure.error))
