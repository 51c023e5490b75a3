"""The worker's loop, with runners that the tests steer."""

import threading

import pytest

from psclient.core.cancellation import CancellationManager
from psclient.core.outcome import CallReport
from psclient.tests.core.support import (
    PATIENCE,
    Background,
    Boom,
    QueueWithWorkers,
    SteppedRunner,
    is_cancelled,
    is_parked,
    put,
    put_fusable,
    wait_until,
)


@pytest.fixture
def pool():
    with QueueWithWorkers() as pool:
        yield pool


def test_a_function_runs_alone_until_it_is_measured(pool):
    closures = put_fusable(pool.queue, 3, seconds=None)
    pool.start_worker(runner := SteppedRunner(), index=5)
    attempt = runner.next_attempt()
    assert attempt.call == closures[:1] and runner.prepared == 1
    attempt.end(CallReport(["a"], result_bytes=40))
    assert closures[0].get(PATIENCE) == "a" and closures[0].worker == 5
    assert closures[1].stats.seconds > 0 and closures[1].stats.result_bytes == 40


def test_result_bytes_are_measured_per_closure(pool):
    closures = put_fusable(pool.queue, 4)
    pool.start_worker(runner := SteppedRunner())
    runner.next_attempt().end(CallReport("abcd", result_bytes=40))
    pool.queue.wait(PATIENCE)
    assert closures[0].stats.result_bytes == 10


@pytest.mark.parametrize("kind", [Boom, SystemExit])
def test_what_a_runner_raises_is_the_closures_error_and_the_worker_lives_on(pool, kind):
    pool.start_worker(runner := SteppedRunner())
    put(pool.queue)
    runner.next_attempt().end(error := kind())
    assert Background(pool.queue.wait).error() is error
    closure = put(pool.queue)
    assert runner.next_attempt().call == [closure]


def test_an_error_stops_another_workers_call_with_no_help_from_the_user(pool):
    pool.start_worker(runner := SteppedRunner())
    pool.start_worker(runner)
    put(pool.queue), put(pool.queue)
    endless, failing = runner.next_attempt(), runner.next_attempt()
    failing.end(CallReport(error=(error := Boom())))
    endless.call[0].wait(PATIENCE)
    assert is_cancelled(endless.call[0], error)


def test_a_cancellation_between_dispatch_and_the_scope_is_not_lost():
    class LateManager(CancellationManager):
        def scope(self, *args):
            pool.queue.abort(error)
            return super().scope(*args)

    error = Boom()
    with QueueWithWorkers(LateManager()) as pool:
        pool.start_worker(runner := SteppedRunner())
        closure = put(pool.queue)
        closure.wait(PATIENCE)
        assert is_cancelled(closure, error) and closure.attempts == 0 and runner.never_ran()


def test_wake_makes_an_idle_worker_prepare_again(pool):
    pool.start_worker(runner := SteppedRunner())
    wait_until(lambda: runner.prepared == 1)
    pool.queue.workers.wake(0)
    wait_until(lambda: runner.prepared == 2)
    assert runner.never_ran()


@pytest.mark.parametrize("interrupt", [False, True])
def test_stop_ends_an_idle_worker(pool, interrupt):
    worker = pool.start_worker(SteppedRunner())
    wait_until(lambda: is_parked(worker._thread))
    worker.stop(interrupt=interrupt)
    assert worker.join(PATIENCE)


def test_stop_lets_the_current_call_finish_and_takes_no_other(pool):
    worker = pool.start_worker(runner := SteppedRunner())
    current, following = put(pool.queue), put(pool.queue)
    attempt = runner.next_attempt()
    worker.stop()
    assert not worker.join(0) and not attempt.scope.cancelled
    attempt.end(CallReport(["result"]))
    assert worker.join(PATIENCE)
    assert current.get(0) == "result" and following.attempts == 0


@pytest.mark.parametrize("draining", [False, True])
def test_stop_with_interrupt_sends_back_this_workers_call_alone(pool, draining):
    worker = pool.start_worker(leaving := SteppedRunner())
    closure = put(pool.queue)
    leaving.next_attempt()
    pool.start_worker(staying := SteppedRunner())
    put(pool.queue)
    bystander = staying.next_attempt()
    if draining:
        worker.stop()
    worker.stop(interrupt=True)
    assert worker.join(PATIENCE) and not bystander.scope.cancelled
    bystander.end(CallReport([None]))
    assert staying.next_attempt().call == [closure]
    assert (closure.attempts, closure.workers_lost, closure.worker) == (2, 0, 1)


def test_a_stopped_worker_ends_though_its_index_is_attached_again_at_once(pool, monkeypatch):
    entered, replaced = threading.Event(), threading.Event()
    get_call = pool.queue.dispatcher.get_call

    def slow_get_call(*args, **kwargs):
        entered.set()
        replaced.wait(PATIENCE)
        return get_call(*args, **kwargs)

    monkeypatch.setattr(pool.queue.dispatcher, "get_call", slow_get_call)
    old = pool.start_worker(SteppedRunner(), index=0)
    assert entered.wait(PATIENCE)
    old.stop()
    pool.start_worker(SteppedRunner(), index=0)
    replaced.set()
    thread = old._thread
    wait_until(lambda: not thread.is_alive() or is_parked(thread))
    assert old.join(0), "The stopped worker is waiting for its successor's closures."
