"""The faults of the stock coordinator's queue, none of which this one may have."""

from psclient.core.closure import Closure
from psclient.core.outcome import CallReport
from psclient.tests.core.support import (
    PATIENCE,
    Background,
    Boom,
    Cancelled,
    QueueWithWorkers,
    SteppedRunner,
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


def test_putting_back_does_not_block_on_a_full_queue():
    queue = make_queue(max_queued=1)
    running = [dispatch(queue) for _ in range(3)]
    last = put(queue)
    for worker in [Background(put_back, queue, closure) for closure in running]:
        worker.result()
    assert [take(queue, 0) for _ in range(4)] == [*running, last]


def test_a_producer_blocked_on_a_full_queue_does_not_sleep_through_an_error():
    queue = make_queue(max_queued=1)
    running, _, closure = dispatch(queue), put(queue), Closure()
    producer = Background(queue.put, closure).blocked()
    fail(queue, running, error := Boom())
    assert producer.error() is error
    assert is_cancelled(closure, error)
    assert_usable(queue)


def test_join_does_not_block_another_threads_schedule_nor_wait_for_it():
    queue = make_queue()
    earlier = dispatch(queue)
    join = Background(queue.wait).blocked()
    later = Background(put, queue).result()
    finish(queue, earlier)
    join.result()
    assert not later.settled


def test_a_second_join_does_not_overrun_its_timeout():
    queue = make_queue()
    closure = dispatch(queue)
    first = Background(queue.wait).blocked()
    assert isinstance(Background(queue.wait, 0.001).error(), TimeoutError)
    first.blocked()
    finish(queue, closure)
    first.result()


def test_of_two_concurrent_done_calls_after_an_error_neither_raises_none():
    queue = make_queue()
    running = dispatch(queue)
    error = fail_one(queue)
    callers = [Background(queue.done).blocked() for _ in range(2)]
    put_back(queue, running)
    assert {caller.error() for caller in callers} == {error, None}
    assert [caller.result() for caller in callers if not caller.error()] == [True]


def test_stopping_does_not_leave_fetch_and_join_waiting():
    queue = make_queue()
    running, queued = dispatch(queue), put(queue)
    callers = [Background(wait).blocked() for wait in (running.get, queued.get, queue.wait)]
    queue.close(0)
    assert [type(caller.error()) for caller in callers] == [Cancelled] * 3


def test_a_closure_built_before_an_error_does_not_keep_a_spent_cancellation():
    with QueueWithWorkers() as pool:
        pool.start_worker(runner := SteppedRunner())
        early = Closure()
        put(pool.queue)
        spent = runner.next_attempt().scope
        pool.queue.abort(error := Boom())
        assert Background(pool.queue.wait).error() is error

        pool.queue.put(early)
        fresh = runner.next_attempt().scope
        assert spent.cancelled and not fresh.cancelled
        pool.queue.cancel_all()
        assert fresh.cancelled and is_cancelled(early)


def test_cancellation_is_bound_per_attempt():
    with QueueWithWorkers() as pool:
        pool.start_worker(runner := SteppedRunner())
        closure = put(pool.queue)
        first = runner.next_attempt()
        pool.manager.start_cancel()
        second = runner.next_attempt()
        assert first.call == second.call == [closure]
        assert first.scope.cancelled and not second.scope.cancelled


def test_a_value_is_not_published_before_it_is_copied_off_the_worker():
    with QueueWithWorkers() as pool:
        pool.start_worker(runner := SteppedRunner())
        closure, seen = put(pool.queue), []
        closure.listen(lambda: seen.append(closure.result))
        runner.next_attempt().end(CallReport(lost="it died with the result"))
        retry = runner.next_attempt()
        assert not closure.settled
        retry.end(CallReport(["copied"]))
        pool.queue.wait(PATIENCE)
        assert seen == ["copied"]


def test_counts_of_transient_errors_do_not_add_up_over_a_long_job():
    with QueueWithWorkers(max_attempts=2) as pool:
        pool.start_worker(runner := SteppedRunner())
        closures = [put(pool.queue) for _ in range(20)]
        for _ in closures:
            runner.next_attempt().end(CallReport(lost="a blip"))
            runner.next_attempt().end(CallReport(["result"]))
        pool.queue.wait(PATIENCE)
        assert {(c.get(0), c.attempts, c.workers_lost) for c in closures} == {("result", 2, 1)}
