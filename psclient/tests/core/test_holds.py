"""Keeping the closures still, as a checkpoint needs."""

import pytest

from psclient.tests.core.support import (
    Background,
    Boom,
    assert_usable,
    dispatch,
    fail_one,
    make_queue,
    put,
    put_kin,
)


def test_a_hold_cuts_a_call_at_its_limit_until_it_is_moved_or_released():
    queue = make_queue()
    queue.attach(0)
    closures = put_kin(queue, 9)
    with queue.hold(3) as hold:
        assert queue.get_call(0, 0) == closures[:3]
        worker = Background(queue.get_call, 0).blocked()
        queue.move(hold, 5)
        assert worker.result() == closures[3:5]
        worker = Background(queue.get_call, 0).blocked()
    assert worker.result() == closures[5:]


def test_reach_waits_until_the_limit_has_finished():
    queue = make_queue()
    put_kin(queue, 3)
    with queue.hold(2) as hold:
        saver = Background(queue.reach, hold)
        for _ in range(2):
            closure = queue.get(0)
            saver.blocked()
            queue.mark_finished(closure)
        saver.result()
        assert queue.finished == 2 and queue.get(0) is None


def test_reach_times_out():
    queue = make_queue()
    with queue.hold(1) as hold, pytest.raises(TimeoutError):
        queue.reach(hold, 0.001)


def test_a_closure_that_goes_back_does_not_use_up_the_limit():
    queue = make_queue()
    with queue.hold(1):
        closure = dispatch(queue)
        worker = Background(queue.get).blocked()
        queue.put_back(closure)
        assert worker.result() is closure


def test_the_tightest_hold_wins():
    queue = make_queue()
    first, _ = put(queue), put(queue)
    with queue.hold(1):
        with queue.paused():
            assert queue.get(0) is None
        assert (queue.get(0), queue.get(0)) == (first, None)


def test_paused_waits_for_what_runs_and_lets_nothing_start():
    queue = make_queue()
    running, queued = dispatch(queue), put(queue)

    def look():
        with queue.paused():
            put(queue)
            return queue.get(0), queue.counts()

    saver = Background(look).blocked()
    assert queue.get(0) is None
    queue.mark_finished(running)
    assert saver.result() == (None, (2, 0))
    assert queue.get(0) is queued


def test_an_exception_ends_the_pause():
    queue = make_queue()
    with pytest.raises(Boom), queue.paused():
        raise Boom
    assert_usable(queue)


def test_pausing_leaves_a_pending_error_for_the_next_caller():
    queue = make_queue()
    error = fail_one(queue)
    with queue.paused():
        assert queue.counts() == (0, 0)
    assert Background(queue.done).error() is error
