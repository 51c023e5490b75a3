"""Every kind of wait ends on `close`, and survives Ctrl-C."""

import itertools
import sys
import threading

import pytest

from psclient.core.closure import Closure
from psclient.tests.core.support import (
    PATIENCE,
    Background,
    Boom,
    Cancelled,
    CtrlC,
    assert_usable,
    dispatch,
    fail_one,
    finish,
    is_cancelled,
    is_parked,
    make_queue,
    put,
    put_back,
    take,
    validate,
    wait_until,
)

MAIN = threading.main_thread()

# Each of these is given a queue of capacity 1 and its inflight closure, and returns a wait.


def put_on_a_full_queue(queue, running):
    put(queue)
    return lambda: put(queue)


def put_draining(queue, running):
    fail_one(queue)
    return lambda: put(queue)


def wait(queue, running):
    return queue.wait


def wait_draining(queue, running):
    fail_one(queue)
    return queue.wait


def done_draining(queue, running):
    fail_one(queue)
    return queue.done


def cancel_all(queue, running):
    return queue.cancel_all


def outcome_wait(queue, running):
    return running.wait


def outcome_get(queue, running):
    return running.get


def get(queue, running):
    return lambda: take(queue)


def get_call(queue, running):
    queue.dispatcher.attach(0)
    return lambda: queue.dispatcher.get_call(0)


def paused(queue, running):
    def pause():
        with queue.barrier.paused():
            pytest.fail("Paused while a closure was running.")

    return pause


# What each wait raises when the queue is closed under it.
WAITS = {
    put_on_a_full_queue: RuntimeError,
    put_draining: Boom,
    wait: Cancelled,
    wait_draining: Boom,
    done_draining: Boom,
    cancel_all: None,
    outcome_wait: None,
    outcome_get: Cancelled,
    get: None,
    get_call: None,
    paused: RuntimeError,
}


@pytest.mark.parametrize("call_stops", [True, False], ids=["call_stops", "call_is_stuck"])
@pytest.mark.parametrize("arrange", WAITS)
def test_close_ends_the_wait(arrange, call_stops):
    queue = make_queue(max_queued=1)
    running = dispatch(queue)
    waiter = Background(arrange(queue, running)).blocked()
    if call_stops:
        closer = Background(queue.close).blocked()
        put_back(queue, running)
        closer.result()
    else:
        queue.close(0.001)
    if WAITS[arrange]:
        assert type(waiter.error()) is WAITS[arrange]
    else:
        assert not waiter.result()
    assert running.failure.cancelled
    assert queue.counts() == (0, 0)
    validate(queue)


def test_a_report_that_comes_after_close_gave_up_is_ignored():
    queue = make_queue()
    running = dispatch(queue)
    queue.close(0)
    finish(queue, running, "late")
    assert is_cancelled(running) and running.result is None


def test_a_closed_queue_refuses_work_and_may_be_closed_again():
    queue = make_queue()
    queue.close()
    queue.close()
    for operation in (lambda: put(queue), queue.wait, queue.done, queue.cancel_all):
        with pytest.raises(RuntimeError, match="closed"):
            operation()
    assert take(queue) is None


def interrupt(blocking_call):
    with CtrlC() as ctrl_c:
        user = Background(lambda: (wait_until(lambda: is_parked(MAIN)), ctrl_c.press()))
        with pytest.raises(KeyboardInterrupt):
            blocking_call()
        user.result()


@pytest.mark.parametrize("arrange", WAITS)
def test_ctrl_c_interrupts_the_wait_and_leaves_the_queue_usable(arrange):
    queue = make_queue(max_queued=1)
    running = dispatch(queue)
    interrupt(arrange(queue, running))
    finish(queue, running, "result")
    while closure := take(queue, 0):
        finish(queue, closure)
    if WAITS[arrange] is Boom:
        with pytest.raises(Boom):
            queue.done()
    assert running.get(0) == "result"
    assert_usable(queue)


def test_ctrl_c_during_close_leaves_nothing_unsettled():
    queue = make_queue()
    running = dispatch(queue)
    interrupt(queue.close)
    assert is_cancelled(running)


def test_ctrl_c_while_a_waking_join_waits_for_the_lock_does_not_break_the_lock():
    """A join wakes at every report, so on a busy queue it is often waiting for the lock."""
    queue = make_queue()
    running, _ = dispatch(queue), dispatch(queue)

    def press_under_the_lock():
        queue._shared.changed.notify_all()
        wait_until(lambda: not waits_for_notice())
        ctrl_c.press(seconds=0.25)

    def report():
        wait_until(lambda: is_parked(MAIN))
        running.listen(press_under_the_lock)
        finish(queue, running)

    def waits_for_notice():
        frame = sys._current_frames()[MAIN.ident]
        return frame.f_code.co_name == "wait" and not frame.f_locals.get("gotit")

    with CtrlC() as ctrl_c:
        worker = Background(report)
        with pytest.raises(KeyboardInterrupt):
            queue.wait(PATIENCE)
        assert worker.error() is None


def test_ctrl_c_anywhere_in_put_leaves_the_queue_usable():
    """CPython runs signal handlers on entering a function, so this interrupts each in turn."""

    def interrupt_at(calls):
        def profile(frame, event, _):
            if event == "call" and next(calls) == 0:
                raise KeyboardInterrupt

        return profile

    for position in itertools.count():
        queue, closure = make_queue(), Closure()
        worker = Background(take, queue).blocked()
        previous = sys.getprofile()
        try:
            sys.setprofile(interrupt_at(itertools.count(-position)))
            queue.put(closure)
            interrupted = False
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.setprofile(previous)
        try:
            # The closure is either not in the queue, or on its way to the idle worker.
            parked = is_parked(worker.thread)
            assert not parked or queue.done(), f"Stranded by Ctrl-C at call {position}."
        finally:
            queue.close(0)
            worker.result()
        if not interrupted:
            break
