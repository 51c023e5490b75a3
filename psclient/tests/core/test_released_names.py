"""The queue's released names act on the same state as its parts."""

import pytest

from psclient.core.cached_values import CachedValue
from psclient.core.call_report import CallReport
from psclient.core.closure import FunctionStats
from psclient.core.errors import NoMatchingWorkerError
from psclient.core.journal import Journal
from psclient.core.placement import Placement, ResourceAmounts
from psclient.core.queue import Closure
from psclient.tests.core.support import Boom, assert_usable, dispatch, make_queue, put


def test_the_names_for_workers_and_their_cached_values():
    queue, cached = make_queue(), CachedValue(60)
    queue.declare(worker=0, has=ResourceAmounts.of({"memory": 100}))
    queue.attach(worker=0)
    queue.store(blobs=[cached], worker=0)
    assert queue.held_by(worker=0) == {cached} and queue.memory_used(worker=0) == 60
    queue.dropped.append(cached)
    queue.tick()
    assert not queue.workers.cached_on(0)
    queue.retire(worker=0, why="It has gone.")
    with pytest.raises(NoMatchingWorkerError, match="It has gone"):
        put(queue, placement=Placement(0))


def test_the_names_for_calls_and_dispatch_limits():
    queue = make_queue()
    queue.attach(0)
    first, second = put(queue), put(queue)
    queue.wake(worker=0)
    assert queue.get_call(0, 0) == [] and queue.depth == 2
    with queue.hold(limit=0) as hold:
        assert queue.get_call(0, 0) == []
        queue.move(hold=hold, limit=1)
        assert queue.get_call(worker=0, timeout=0, retired=bool) == [first]
        assert queue.headroom() == 1
        queue.report(call=[first], report=CallReport([None]))
        queue.reach(hold=hold, timeout=0)
    with queue.paused():
        assert queue.get(0) is None
    queue.detach(worker=0)
    assert queue.get_call(0, 0) == [] and queue.get(0) is second
    assert queue.finished == queue.tally()["finished"] == 1


def test_the_names_for_errors():
    queue = make_queue(journal=(journal := Journal()))
    queue.attach(0)
    late = put(queue, timeout=1)
    queue.get_call(0, 0)
    queue.expire(closure=late, attempt=1)
    assert isinstance(late.failure.error, TimeoutError)
    assert [event.kind for event in journal.events] == ["error"]
    queue.salvage(worker=0, error=Boom())
    queue.forgive(kind=TimeoutError)
    assert_usable(queue)


def test_reporting_a_closure_that_is_not_inflight_describes_it():
    queue = make_queue()
    assert repr(Closure()) == "<Closure new>"
    closure = dispatch(queue)
    closure.stats = FunctionStats(name="step")
    queue.mark_failed(closure, Boom())
    with pytest.raises(AssertionError, match="#0 'step' settled attempts=1 failure=Boom> is not"):
        queue.mark_finished(closure)
