"""Stopping dispatch, as a checkpoint needs."""

import pytest

from psclient.tests.core.support import (
    Background,
    Boom,
    assert_usable,
    dispatch,
    fail_one,
    finish,
    make_queue,
    put,
    put_back,
    put_fusable,
    take,
)


def test_a_dispatch_limit_cuts_a_call_until_it_is_moved_or_released():
    queue = make_queue()
    queue.dispatcher.attach(0)
    closures = put_fusable(queue, 9)
    with queue.barrier.limit(3) as limit:
        assert queue.dispatcher.get_call(0, 0) == closures[:3]
        worker = Background(queue.dispatcher.get_call, 0).blocked()
        queue.barrier.move(limit, 5)
        assert worker.result() == closures[3:5]
        worker = Background(queue.dispatcher.get_call, 0).blocked()
    assert worker.result() == closures[5:]


def test_wait_for_waits_until_the_limit_has_finished():
    queue = make_queue()
    for _ in range(3):
        put(queue)
    with queue.barrier.limit(2) as limit:
        saver = Background(queue.barrier.wait_for, limit)
        for _ in range(2):
            closure = take(queue, 0)
            saver.blocked()
            finish(queue, closure)
        saver.result()
        assert queue.barrier.finished_steps == 2 and take(queue, 0) is None


def test_wait_for_times_out():
    queue = make_queue()
    with queue.barrier.limit(1) as limit, pytest.raises(TimeoutError):
        queue.barrier.wait_for(limit, 0.001)


def test_a_closure_that_goes_back_does_not_use_up_the_limit():
    queue = make_queue()
    with queue.barrier.limit(1):
        closure = dispatch(queue)
        worker = Background(take, queue).blocked()
        put_back(queue, closure)
        assert worker.result() is closure


def test_the_lowest_limit_wins():
    queue = make_queue()
    first, _ = put(queue), put(queue)
    with queue.barrier.limit(1):
        with queue.barrier.paused():
            assert take(queue, 0) is None
        assert (take(queue, 0), take(queue, 0)) == (first, None)


def test_paused_waits_for_what_runs_and_lets_nothing_start():
    queue = make_queue()
    running, queued = dispatch(queue), put(queue)

    def look():
        with queue.barrier.paused():
            put(queue)
            return take(queue, 0), queue.counts()

    saver = Background(look).blocked()
    assert take(queue, 0) is None
    finish(queue, running)
    assert saver.result() == (None, (2, 0))
    assert take(queue, 0) is queued


def test_an_exception_ends_the_pause():
    queue = make_queue()
    with pytest.raises(Boom), queue.barrier.paused():
        raise Boom
    assert_usable(queue)


def test_pausing_leaves_a_pending_error_for_the_next_caller():
    queue = make_queue()
    error = fail_one(queue)
    with queue.barrier.paused():
        assert queue.counts() == (0, 0)
    assert Background(queue.done).error() is error
