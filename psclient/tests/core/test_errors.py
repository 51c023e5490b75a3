"""Who gets an error, how often, and what it does to the other closures."""

import pytest

from psclient.core.closure import Closure
from psclient.core.errors import WorkerLostError
from psclient.core.outcome import CallReport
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
    put_fusable,
    take,
)


def test_repeated_errors_are_each_raised_once_and_cleared_in_turn():
    manager = RecordingManager()
    queue = make_queue(manager)
    for count, operation in enumerate([queue.wait, queue.done, lambda: put(queue)] * 3, 1):
        running, queued = dispatch(queue), put(queue)
        fail(queue, running, error := Boom())
        assert Background(operation).error() is error
        assert is_cancelled(queued, error)
        assert manager.cancels == count
        assert_usable(queue)


def test_fetching_an_error_does_not_clear_it():
    queue = make_queue()
    closure = dispatch(queue)
    fail(queue, closure, error := Boom())
    assert Background(closure.get).error() is error
    assert Background(queue.done).error() is error


def test_abort_acts_as_a_closures_error_and_never_masks_an_earlier_one():
    queue = make_queue()
    queued = put(queue)
    queue.abort(first := Boom())
    queue.abort(Boom())
    assert is_cancelled(queued, first)
    assert Background(queue.done).error() is first
    assert_usable(queue)


def test_clear_error_clears_only_its_own_kind_of_error():
    queue = make_queue()
    error = fail_one(queue)
    queue.clear_error(KeyError)
    assert Background(queue.done).error() is error
    fail_one(queue)
    queue.clear_error(Boom)
    assert_usable(queue)


def test_one_of_many_blocked_producers_gets_the_error_and_all_their_closures_are_cancelled():
    queue = make_queue(max_queued=1)
    running, _ = dispatch(queue), put(queue)
    closures = [Closure() for _ in range(4)]
    producers = [Background(queue.put, closure).blocked() for closure in closures]
    fail(queue, running, error := Boom())
    assert [producer.error() for producer in producers if producer.error()] == [error]
    assert all(is_cancelled(closure, error) for closure in closures)
    assert_usable(queue)


def test_cancel_all_waits_for_what_runs_and_is_not_an_error():
    queue = make_queue()
    stopped, failing, lucky, queued = *(dispatch(queue) for _ in range(3)), put(queue)
    join = Background(queue.wait).blocked()
    canceller = Background(queue.cancel_all).blocked()
    assert is_cancelled(queued)
    put_back(queue, stopped)
    fail(queue, failing, error := Boom())
    canceller.blocked()
    finish(queue, lucky, 1)
    assert canceller.error() is join.error() is None
    assert is_cancelled(stopped) and failing.failure.error is error and lucky.get(0) == 1
    assert_usable(queue)


def test_cancel_all_spares_and_does_not_wait_for_later_closures():
    queue = make_queue()
    earlier = dispatch(queue)
    canceller = Background(queue.cancel_all).blocked()
    later = dispatch(queue)
    put_back(queue, earlier)
    canceller.result()
    put_back(queue, later)
    assert take(queue, 0) is later


def test_a_closure_that_loses_max_attempts_workers_fails():
    queue = make_queue(max_attempts=3)
    closure = put(queue)
    for number in range(3):
        assert take(queue, 0) is closure
        queue.dispatcher.report([closure], CallReport(lost=f"worker {number} died"))
    with pytest.raises(WorkerLostError, match="lost 3 workers.*worker 2 died"):
        queue.wait(0)
    assert closure.attempts == 3


def test_a_closure_that_kills_workers_does_not_take_its_neighbours_with_it():
    queue = make_queue(max_attempts=2)
    queue.dispatcher.attach(0)
    innocent, killer = put_fusable(queue, 2)
    queue.dispatcher.report(queue.dispatcher.get_call(0, 0), CallReport(lost="it died"))
    queue.dispatcher.report(queue.dispatcher.get_call(0, 0), CallReport(["fine"]))
    queue.dispatcher.report(queue.dispatcher.get_call(0, 0), CallReport(lost="it died"))
    assert innocent.get(0) == "fine"
    assert isinstance(killer.failure.error, WorkerLostError)
    (group,) = queue.journal.errors.latest(9)
    assert "WorkerLostError" in group.text and (group.errors, group.workers) == (1, {0})
