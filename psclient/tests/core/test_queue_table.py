"""Each operation of the queue, one promise at a time."""

import pytest

from psclient.core.closure import Closure
from psclient.tests.core.support import (
    Background,
    Boom,
    RecordingManager,
    assert_usable,
    dispatch,
    fail,
    fail_one,
    finish,
    is_cancelled,
    make_queue,
    put,
    put_back,
    take,
)


def test_put_blocks_while_the_queue_is_full():
    queue = make_queue(max_queued=2)
    first, _ = put(queue), put(queue)
    producer = Background(put, queue).blocked()
    assert queue.counts() == (2, 0)
    assert take(queue, 0) is first
    assert not producer.result().settled
    assert queue.counts() == (2, 1)


def test_put_with_an_error_pending_cancels_its_closure_drains_and_raises():
    queue = make_queue()
    running = dispatch(queue)
    error = fail_one(queue)
    closure = Closure()
    producer = Background(queue.put, closure).blocked()
    assert is_cancelled(closure, error)
    put_back(queue, running)
    assert producer.error() is error
    assert_usable(queue)


def test_get_makes_the_next_closure_inflight():
    queue = make_queue()
    closures = [put(queue) for _ in range(3)]
    for taken, closure in enumerate(closures, 1):
        assert take(queue, 0) is closure
        assert queue.counts() == (3 - taken, taken)
        assert closure.attempts == 1


def test_get_waits_for_a_put():
    queue = make_queue()
    consumer = Background(take, queue).blocked()
    closure = put(queue)
    assert consumer.result() is closure


@pytest.mark.parametrize("timeout", [0, 0.001])
def test_get_returns_none_on_timeout(timeout):
    assert take(make_queue(), timeout) is None


def test_put_back_requeues_past_any_capacity_and_in_the_old_place():
    queue = make_queue(max_queued=1)
    first, second = dispatch(queue), put(queue)
    put_back(queue, first)
    assert queue.counts() == (2, 0)
    assert [take(queue, 0), take(queue, 0)] == [first, second]
    assert first.attempts == 2


def test_put_back_wakes_a_waiting_get():
    queue = make_queue()
    closure = dispatch(queue)
    consumer = Background(take, queue).blocked()
    put_back(queue, closure)
    assert consumer.result() is closure


def test_put_back_cancels_if_an_error_is_pending():
    queue = make_queue()
    closure = dispatch(queue)
    error = fail_one(queue)
    put_back(queue, closure)
    assert is_cancelled(closure, error)
    assert queue.counts() == (0, 0)


def test_a_result_ends_an_inflight_closure():
    queue = make_queue()
    closure = dispatch(queue)
    finish(queue, closure, 7)
    assert closure.get(0) == 7
    assert (queue.counts(), queue.barrier.finished_steps) == ((0, 0), 1)


def test_an_error_cancels_everything_when_it_happens():
    manager = RecordingManager()
    queue = make_queue(manager)
    failing, queued = dispatch(queue), put(queue)
    fail(queue, failing, error := Boom())
    assert failing.failure.error is error
    assert is_cancelled(queued, error)
    assert manager.cancels == 1


def test_mark_failed_keeps_the_first_error_and_a_later_one_stays_on_its_closure():
    queue = make_queue()
    running = dispatch(queue)
    first = fail_one(queue)
    fail(queue, running, later := Boom())
    assert Background(queue.wait).error() is first
    assert running.failure.error is later
    assert_usable(queue)


def test_wait_and_done_report_completion():
    queue = make_queue()
    assert queue.done()
    closure = put(queue)
    assert not queue.done()
    waiter = Background(queue.wait).blocked()
    take(queue, 0)
    waiter.blocked()
    assert not queue.done()
    finish(queue, closure)
    assert waiter.error() is None
    assert queue.done()


@pytest.mark.parametrize("operation", ["wait", "done"])
def test_wait_and_done_raise_the_pending_error_once_nothing_is_inflight(operation):
    queue = make_queue()
    running = [dispatch(queue), dispatch(queue)]
    error = fail_one(queue)
    caller = Background(getattr(queue, operation))
    for closure in running:
        caller.blocked()
        finish(queue, closure, "in time")
    assert caller.error() is error
    assert [closure.get(0) for closure in running] == ["in time"] * 2
    assert_usable(queue)


@pytest.mark.parametrize("state", ["new", "queued", "settled"])
@pytest.mark.parametrize("operation", [put_back, finish, fail])
def test_ending_a_closure_with_nothing_inflight_raises_assertion_error(operation, state):
    queue = make_queue()
    closure = Closure() if state == "new" else put(queue)
    if state == "settled":
        finish(queue, take(queue, 0))
    before = queue.counts(), queue.barrier.finished_steps, closure.settled
    with pytest.raises(AssertionError, match="not inflight"):
        operation(queue, closure, *([Boom()] if operation is fail else []))
    assert (queue.counts(), queue.barrier.finished_steps, closure.settled) == before
    assert queue.done() == (state != "queued")
