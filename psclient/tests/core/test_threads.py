"""Many producers and real workers at once."""

import functools

import pytest

from psclient.core.closure import Closure, FunctionStats
from psclient.tests.core.support import (
    PATIENCE,
    Background,
    Boom,
    CallingRunner,
    QueueWithWorkers,
    eager_switching,
    put,
    validate,
)


@pytest.mark.parametrize("max_queued", [1, 1000])
def test_closures_put_from_many_threads_each_run_once(max_queued):
    ran, stats = [], FunctionStats()

    def work(name):
        ran.append(name)
        return name

    def produce(producer):
        names = [(producer, number) for number in range(100)]
        closures = [
            put(pool.queue, functools.partial(work, n), stats=stats, fusion_key=1) for n in names
        ]
        pool.queue.wait(PATIENCE)
        assert [closure.get(0) for closure in closures] == names

    with eager_switching(), QueueWithWorkers(max_queued=max_queued) as pool:
        for _ in range(3):
            pool.start_worker(CallingRunner())
        for producer in [Background(produce, number) for number in range(8)]:
            producer.result()
        assert len(ran) == len(set(ran)) == pool.queue.barrier.finished_steps == 800


def test_errors_that_race_with_producers_are_raised_once_and_strand_nothing():
    closures, raised, stats = [], [], FunctionStats()

    def fail():
        raise Boom

    def noting_errors(operation, *args):
        try:
            operation(*args)
        except Boom as error:
            raised.append(error)

    def produce():
        for number in range(150):
            closure = Closure(fail if number % 15 == 7 else int, stats=stats, fusion_key=1)
            closures.append(closure)
            noting_errors(pool.queue.put, closure)

    with eager_switching(), QueueWithWorkers(max_queued=4) as pool:
        for _ in range(3):
            pool.start_worker(CallingRunner())
        for producer in [Background(produce) for _ in range(4)]:
            producer.result()
        noting_errors(pool.queue.wait, PATIENCE)
        validate(pool.queue)
        assert pool.queue.done() and all(closure.settled for closure in closures)
    assert len(raised) == len(set(raised)) > 0
    causes = {c.failure.error.__cause__ for c in closures if c.failure and c.failure.cancelled}
    assert causes <= set(raised)
