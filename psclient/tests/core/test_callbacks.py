"""The thread that runs users' callbacks."""

import asyncio
import threading

import pytest

from psclient.core.callbacks import CallbackRunner
from psclient.tests.core.support import (
    PATIENCE,
    Background,
    Boom,
    wait_until,
)


def test_callbacks_run_in_order_and_off_the_callers_thread():
    callbacks, seen = CallbackRunner(), []
    for number in range(200):
        callbacks.submit(lambda n=number: seen.append((n, threading.current_thread())))
    callbacks.flush(PATIENCE)
    assert [number for number, _ in seen] == list(range(200))
    assert threading.current_thread() not in {thread for _, thread in seen}


@pytest.mark.parametrize("kind", [Boom, SystemExit, asyncio.CancelledError])
def test_a_callback_that_raises_is_logged_and_the_next_one_runs(kind, caplog):
    callbacks, threads, seen = CallbackRunner(), [], []

    def fail():
        threads.append(threading.current_thread())
        raise kind

    callbacks.submit(fail)
    callbacks.submit(lambda: seen.append("next"))
    wait_until(lambda: threads and not threads[0].is_alive())
    assert "add_done_callback raised" in caplog.text
    callbacks.flush(PATIENCE)
    assert seen == ["next"]


def test_flush_waits_for_a_running_callback_or_times_out():
    callbacks, gate = CallbackRunner(), threading.Event()
    callbacks.submit(lambda: gate.wait(PATIENCE))
    with pytest.raises(TimeoutError, match="callback"):
        callbacks.flush(0.001)
    flush = Background(callbacks.flush).blocked()
    gate.set()
    flush.result()


def test_a_callback_may_flush_and_submit():
    callbacks, reached = CallbackRunner(), threading.Event()
    callbacks.submit(lambda: (callbacks.flush(), callbacks.submit(reached.set)))
    assert reached.wait(PATIENCE)


def test_the_thread_ends_when_idle_and_comes_back():
    callbacks, threads = CallbackRunner(), []
    for count in (1, 2):
        callbacks.submit(lambda: threads.append(threading.current_thread()))
        callbacks.flush(PATIENCE)
        assert len(threads) == count
        wait_until(lambda: not threads[-1].is_alive())
