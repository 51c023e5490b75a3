"""Random histories of the queue, compared after every step with `model.Model`.

To cover a new operation, give the model a method for it and add a rule that does it to both. There
is one thread, so an operation that would block is done on the `SchedulerState` without its wait.
"""

import contextlib
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from psclient.core.cached_values import CachedValue
from psclient.core.closure import Closure, FunctionStats
from psclient.core.errors import InputError, NoMatchingWorkerError, WorkerLostError
from psclient.core.outcome import CallReport
from psclient.core.placement import Placement, ResourceAmounts
from psclient.core.scheduler.fusion import CALL_BYTES, CALL_SECONDS
from psclient.tests.core.model import Entry, Model
from psclient.tests.core.support import (
    Boom,
    RecordingManager,
    is_cancelled,
    make_queue,
    scheduler_of,
    validate,
)
from psclient.timings import TIMINGS

# Kin and measured seconds.
FUNCTIONS = st.sampled_from(
    [("quick", 1e-6), ("slow", CALL_SECONDS / 2.5), ("unmeasured", None), (None, 1e-6)]
)
SIZES = st.sampled_from([0, 1, CALL_BYTES // 2, CALL_BYTES + 1])
WORKERS = st.integers(0, 2)
PICKS = st.integers(0, 30)
PRIORITIES = st.integers(-1, 1)
AMOUNTS = st.sampled_from([{}, {"gpu": 1}, {"memory": 100}, {"gpu": 2, "memory": 2 * CALL_BYTES}])
OPTIONS = st.fixed_dictionaries(
    {},
    optional={"priority": PRIORITIES, "pin": WORKERS, "prefer": WORKERS, "needs": AMOUNTS},
) | st.sampled_from([{}, {"timeout": 1}])
ERRORS = Boom, InputError, WorkerLostError, NoMatchingWorkerError, TimeoutError

while_open = precondition(lambda self: not self.model.closed)
with_calls = precondition(lambda self: self.calls)


def pick(items, number):
    """Counts from the newest, where the unsettled closures are."""
    return items[-1 - number % len(items)]


def real(error):
    return error.closure.failure.error if isinstance(error, Entry) else error


class QueueMachine(RuleBasedStateMachine):
    @initialize(max_attempts=st.integers(1, 3), queued=st.integers(0, 8), tolerant=st.booleans())
    def begin(self, max_attempts, queued, tolerant):
        self.cached_values = [CachedValue(size) for size in (30, 40, 50)]
        self.manager = RecordingManager()
        self.queue = make_queue(
            self.manager, max_attempts=max_attempts, tolerate=lambda error: tolerant
        )
        self.scheduler = scheduler_of(self.queue)
        self.model = Model(max_attempts, tolerant)
        self.calls = []
        self.limits = []
        self.joins = []
        self.raised = []
        self.attach(0)
        self.put(("quick", 1e-6), 0, queued, {})

    # Scheduling.

    @while_open
    @rule(function=FUNCTIONS, size=SIZES, count=st.integers(1, 5), options=OPTIONS)
    def put(self, function, size, count, options):
        for _ in range(count):
            self._put(function, size, [], **options)

    @while_open
    @rule(picks=st.sets(st.integers(0, 2), min_size=1), count=st.integers(1, 3), options=OPTIONS)
    def put_with_cached_values(self, picks, count, options):
        cached_values = [self.cached_values[number] for number in sorted(picks)]
        for _ in range(count):
            self._put((tuple(cached_values), 1e-6), 5, [], cached_values=cached_values, **options)

    @precondition(lambda self: self.model.entries and not self.model.closed)
    @rule(function=FUNCTIONS, picks=st.lists(PICKS, min_size=1, max_size=3), options=OPTIONS)
    def put_with_inputs(self, function, picks, options):
        self._put(function, 0, [pick(self.model.entries, number) for number in picks], **options)

    def _put(self, function, size, inputs, **options):
        fusion_key, seconds = function
        closure = Closure(
            None, [each.closure for each in inputs], FunctionStats(seconds), fusion_key, size
        )
        entry = Entry(closure, inputs, fusion_key, seconds, size, **options)
        closure.cached_values, closure.priority, closure.timeout = (
            entry.cached_values,
            entry.priority,
            entry.timeout,
        )
        closure.placement = Placement(entry.pin, entry.prefer, ResourceAmounts.of(entry.needs))
        closure.listen(lambda: setattr(entry, "settlings", entry.settlings + 1))
        pending = self.model.pending
        if not pending and self.model.has_no_worker(entry):
            with pytest.raises(NoMatchingWorkerError):
                self.queue.put(closure)
            return
        self.model.put(entry)
        if not pending:
            self.queue.put(closure)
            assert (
                entry not in self.model.ready
                or closure.preferred_worker in self.model.best_workers_for(entry)
            )
        elif self.model.inflight:
            self.scheduler.add(closure)
        else:
            self._expect_pending(lambda: self.queue.put(closure))

    @precondition(lambda self: self.model.entries)
    @rule(which=PICKS, priority=PRIORITIES)
    def set_priority(self, which, priority):
        entry = pick(self.model.entries, which)
        self.queue.set_priority(entry.closure, priority)
        if entry in self.model.queued:
            entry.priority = priority

    # The cluster.

    @rule(worker=WORKERS, has=AMOUNTS)
    def declare(self, worker, has):
        self.queue.workers.declare(worker, ResourceAmounts.of(has))
        self.model.declare(worker, has)
        self.model.check_matches()

    @rule(worker=WORKERS)
    def retire(self, worker):
        self.queue.workers.retire(worker, "It has gone.")
        self.model.workers.discard(worker)
        self.model.declared.pop(worker, None)
        self.model.check_matches()

    @rule(which=st.integers(0, 2), worker=WORKERS)
    def store(self, which, worker):
        if worker not in self.model.declared:
            with pytest.raises(NoMatchingWorkerError):
                self.queue.workers.store([self.cached_values[which]], worker)
        else:
            self.queue.workers.store([self.cached_values[which]], worker)
            self.model.store([self.cached_values[which]], worker)
            self.model.woken.add(worker)

    @rule(which=st.none() | st.integers(0, 2), ticks=st.integers(1, 4))
    def drop_and_tick(self, which, ticks):
        if which is not None:
            self.queue.workers.unused_values.append(cached := self.cached_values[which])
            for worker in self.model.workers:
                if cached in self.model.held[worker]:
                    self.model.held[worker].remove(cached)
                    self.model.woken.add(worker)
        for _ in range(ticks):
            self.queue.workers.tick()
        self.model.ticks += ticks

    # Dispatch.

    @rule(worker=WORKERS)
    def get_call(self, worker):
        self._dispatched(self.queue.dispatcher.get_call(worker, 0), worker)

    @precondition(lambda self: self.model.workers and self.model.queued)
    @rule()
    def every_worker_gets_a_call(self):
        for worker in sorted(self.model.workers):
            self.get_call(worker)

    def _dispatched(self, closures, worker):
        entries = self.model.take(worker, closures[0].preferred_worker if closures else None)
        assert closures == [entry.closure for entry in entries]
        if entries:
            self.calls.append(entries)

    @rule(worker=WORKERS)
    def attach(self, worker):
        self.queue.dispatcher.attach(worker)
        self.model.attach(worker)
        self.model.check_matches()

    @rule(worker=WORKERS, for_good=st.booleans())
    def begin_removal(self, worker, for_good):
        if for_good:
            self.queue.dispatcher.detach(worker)
            self.model.workers.discard(worker)
        else:
            self.queue.workers.wake(worker)
            self.model.woken.add(worker)

    # Reports.

    @with_calls
    @rule(which=PICKS)
    def report_finished(self, which):
        call = pick(self.calls, which)
        self._report(call, len(call))

    @with_calls
    @rule(which=PICKS, done=PICKS, how=st.sampled_from(["partial", "error", "interrupted"]))
    def report_stopped(self, which, done, how):
        call = pick(self.calls, which)
        error = Boom() if how == "error" else None
        self._report(call, done % len(call), error=error, interrupted=how == "interrupted")

    @with_calls
    @rule(which=PICKS, done=st.just(0) | PICKS)
    def report_lost(self, which, done):
        call = pick(self.calls, which)
        self._report(call, done % len(call), lost="its worker died")

    def _report(self, call, done, **how):
        self.calls.remove(call)
        report = CallReport([object() for _ in range(done)], **how)
        self.queue.dispatcher.report([entry.closure for entry in call], report)
        if self.model.closed:
            return  # too late to change anything
        self.model.reserved[call[0].worker] = 0
        for entry, result in zip(call, report.results, strict=False):
            self.model.finish(entry, result)
        rest = call[done:]
        if report.lost:
            return self.model.lose(rest)
        if report.error:
            self.model.fail(rest.pop(0), report.error)
        elif report.interrupted:
            self.model.requeue(rest.pop(0))
        for entry in rest:
            self.model.refund(entry)

    # Errors and cancellation.

    @while_open
    @rule()
    def abort(self):
        error = Boom()
        self.queue.abort(error)
        self.model.abort(error)

    @while_open
    @rule()
    def cancel_all(self):
        if self.model.inflight:
            self.scheduler.cancel_all(joins_raise=False)
        else:
            self.queue.cancel_all()
        self.model.cancel_all()

    @precondition(lambda self: self.model.entries)
    @rule(which=PICKS)
    def cancel_one(self, which):
        entry = pick(self.model.entries, which)
        decisive = not entry.ending and not entry.pending_failure
        with mock.patch.object(TIMINGS, "cancel_wait", 0):
            assert self.queue.cancel_one(entry.closure) == decisive
        if decisive:
            self.model.cancel(entry)

    @with_calls
    @rule(which=PICKS, stale=st.booleans())
    def expire(self, which, stale):
        entry = pick(self.calls, which)[0]
        self.queue.dispatcher.expire(entry.closure, entry.attempts - stale)
        if entry.inflight and not entry.pending_failure and not stale:
            self.model.expire(entry)

    @precondition(lambda self: self.model.pending)
    @rule(kind=st.sampled_from([Boom, InputError, WorkerLostError]))
    def clear_error(self, kind):
        self.queue.clear_error(kind)
        if isinstance(real(self.model.pending), kind) and not self.model.inflight:
            self.model.pending = None

    @while_open
    @rule()
    def wait_and_ask_done(self):
        if self.model.unsettled:
            with pytest.raises(TimeoutError):
                self.queue.wait(0)
        elif self.model.pending:
            self._expect_pending(lambda: self.queue.wait(0))
        else:
            self.queue.wait(0)
        if not self.model.pending:
            assert self.queue.done() == (not self.model.unsettled)

    @precondition(lambda self: self.model.pending and self.model.entries and not self.calls)
    @rule()
    def done_raises(self):
        if not self.model.closed:
            self._expect_pending(self.queue.done)

    def _expect_pending(self, operation):
        with pytest.raises(ERRORS) as caught:
            operation()
        assert caught.value is real(self.model.pending)
        assert caught.value not in self.raised
        self.raised.append(caught.value)
        self.model.pending = None

    @precondition(lambda self: self.model.unsettled and len(self.joins) < 2)
    @rule()
    def begin_join(self):
        self.joins.append((self.scheduler.begin_join(), self.model.unsettled))

    # Holds.

    @precondition(lambda self: len(self.limits) < 2)
    @rule(ahead=st.integers(-1, 6))
    def add_limit(self, ahead):
        limit = self.model.finished + ahead
        stack = contextlib.ExitStack()
        dispatch_limit = stack.enter_context(self.queue.barrier.limit(limit))
        self.limits.append((dispatch_limit, stack))
        self.model.limits[dispatch_limit] = limit

    @precondition(lambda self: self.limits)
    @rule(which=PICKS, ahead=st.none() | st.integers(0, 6))
    def release_or_move_limit(self, which, ahead):
        dispatch_limit, stack = pick(self.limits, which)
        if ahead is None:
            stack.close()
            self.limits.remove((dispatch_limit, stack))
            del self.model.limits[dispatch_limit]
        else:
            self.model.limits[dispatch_limit] = self.model.finished + ahead
            self.queue.barrier.move(dispatch_limit, self.model.limits[dispatch_limit])

    # Closing. It ends all that is of interest, so it comes late.

    @precondition(lambda self: len(self.model.entries) > 20)
    @rule()
    def close(self):
        self.queue.close(0)
        self.model.close()
        for operation in (self.queue.done, self.queue.wait, lambda: self.queue.put(Closure())):
            with pytest.raises(RuntimeError, match="closed"):
                operation()

    def teardown(self):
        if hasattr(self, "queue"):
            self.close()
            self.closures_agree()
            assert all(entry.settlings == 1 for entry in self.model.entries)

    # What must hold after every step.

    @invariant()
    def schedule_is_valid(self):
        validate(self.queue)

    @invariant()
    def totals_agree(self):
        model, error = self.model, self.scheduler.error
        assert self.queue.counts() == (len(model.queued), len(model.inflight))
        assert self.queue.barrier.finished_steps == model.finished
        assert self.manager.cancels == model.cancels
        assert (error.error if error else None) is real(model.pending)
        for join, entries in self.joins:
            assert join.remaining == sum(entry in model.unsettled for entry in entries)

    @invariant()
    def workers_agree(self):
        model = self.model
        for worker in model.workers:
            assert self.queue.workers.cached_on(worker) == set(model.held[worker])
            held = sum(cached.size for cached in model.held[worker])
            assert (
                model.closed
                or self.queue.workers.memory_used(worker) == held + model.reserved[worker]
            )
        for entry in model.ready:
            preferred = entry.closure.preferred_worker
            assert preferred is None or (
                preferred in model.workers and entry.fits(model.declared[preferred])
            )

    @invariant()
    def closures_agree(self):
        for entry in self.model.entries:
            closure = entry.closure
            assert (closure.attempts, closure.workers_lost) == (entry.attempts, entry.workers_lost)
            assert closure.worker == entry.worker
            assert closure.settled == bool(entry.ending) == entry.settlings
            if entry.ending:
                assert_ended(closure, *entry.ending)


def assert_ended(closure, kind, detail):
    if kind == "result":
        assert closure.failure is None and closure.result is detail
    elif kind == "cancelled":
        assert is_cancelled(closure, real(detail))
    else:
        error = closure.failure.error
        assert not closure.failure.cancelled
        if kind == "error":
            assert error is detail
        elif kind == "input":
            assert isinstance(error, InputError) and error.__cause__ is real(detail)
        else:
            kinds = {
                "lost": WorkerLostError,
                "late": TimeoutError,
                "unmatched": NoMatchingWorkerError,
            }
            assert isinstance(error, kinds[kind])


TestQueueMachine = QueueMachine.TestCase
TestQueueMachine.settings = settings(
    max_examples=300,
    stateful_step_count=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
