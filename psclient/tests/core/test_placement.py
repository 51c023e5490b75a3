"""Priorities, preferred workers and quota, and waking the right worker for each."""

import pytest

from psclient.core.cached_values import CachedValue
from psclient.core.errors import NoMatchingWorkerError
from psclient.core.outcome import CallReport
from psclient.core.placement import Placement, ResourceAmounts
from psclient.core.scheduler.ready_queues import OVERDUE_TICKS
from psclient.tests.core.support import (
    PATIENCE,
    Background,
    Boom,
    CallingRunner,
    QueueWithWorkers,
    SteppedRunner,
    assert_usable,
    eager_switching,
    finish,
    is_cancelled,
    make_queue,
    put,
    put_fusable,
    scheduler_of,
)
from psclient.timings import TIMINGS

GPU = Placement(needs=ResourceAmounts.of({"gpu": 1}))


@pytest.fixture
def queue():
    queue = make_queue()
    for worker, has in enumerate([{"memory": 100}, {"gpu": 1}, {"memory": 100}]):
        queue.workers.declare(worker, ResourceAmounts.of(has))
        queue.dispatcher.attach(worker)
    return queue


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (Placement(needs=ResourceAmounts.of({"gpu": 2})), 'No worker has the "gpu" .* needs gpu=2'),
        (Placement(0, needs=GPU.needs), 'Worker 0 lacks the "gpu"'),
        (Placement(7), "worker 7, which is not a member"),
    ],
)
def test_a_demand_that_cannot_be_met_says_what_each_worker_has(queue, placement, message):
    has = r"Workers \[0, 2\] have memory=100. Worker 1 has gpu=1."
    with pytest.raises(NoMatchingWorkerError, match=f"{message}.*{has}"):
        put(queue, placement=placement)
    assert_usable(queue)


@pytest.mark.parametrize("placement", [GPU, Placement(1), Placement(prefer=1)])
def test_the_one_sleeper_that_can_run_a_closure_is_woken(queue, placement):
    sleepers = [Background(queue.dispatcher.get_call, worker).blocked() for worker in range(3)]
    closure = put(queue, placement=placement)
    assert sleepers[1].result() == [closure]
    queue.close(0)
    assert sleepers[0].result() == sleepers[2].result() == []


def test_a_preference_lapses_when_its_worker_stays_behind(queue):
    closure = put(queue, placement=Placement(prefer=0))
    idle = Background(queue.dispatcher.get_call, 2)
    for _ in range(OVERDUE_TICKS):
        idle.blocked()
        queue.workers.tick()
    assert idle.result() == [closure]


def test_an_urgent_closure_does_not_wait_long_for_its_preferred_worker(queue):
    ordinary, urgent = put(queue), put(queue, placement=Placement(prefer=0), priority=1)
    for _ in range(OVERDUE_TICKS):
        queue.workers.tick()
    assert [queue.dispatcher.get_call(2, 0) for _ in range(2)] == [[urgent], [ordinary]]


def test_ctrl_c_in_the_middle_of_a_change_strands_nothing(queue, monkeypatch):
    def interrupt(closure):
        monkeypatch.undo()
        raise KeyboardInterrupt

    closure = put(queue)
    monkeypatch.setattr(scheduler_of(queue).ready, "add", interrupt)
    with pytest.raises(KeyboardInterrupt):
        queue.set_priority(closure, 1)
    assert queue.dispatcher.get_call(0, 0) == [closure]


def test_a_pinned_closure_waits_for_a_lost_worker_until_that_is_given_up(queue):
    closure = put(queue, placement=Placement(0))
    queue.dispatcher.detach(0)
    assert queue.dispatcher.get_call(1, 0) == [] and not closure.settled
    queue.workers.retire(0, "It never came back.")
    with pytest.raises(NoMatchingWorkerError, match="It never came back"):
        queue.wait(0)


def test_copies_are_evicted_for_a_closure_and_the_oldest_go_first(queue):
    old, used, new = CachedValue(30), CachedValue(30), CachedValue(30)
    for cached in used, old, new:
        queue.workers.store([cached], 0)
    assert queue.dispatcher.get_call(0, 0) == []  # woken, to fetch them
    closure = put(queue, cached_values=[used], size=40)
    assert queue.dispatcher.get_call(0, 0) == [closure]
    assert (queue.workers.cached_on(0), queue.workers.memory_used(0)) == ({used, new}, 100)
    finish(queue, closure)
    assert queue.workers.memory_used(0) == 60


def test_cancelled_closures_do_not_pile_up_behind_one_that_waits(queue):
    heap = put(queue).heap
    for _ in range(1000):
        assert queue.cancel_one(put(queue))
    assert len(heap._entries) <= 2


def test_cancelling_one_closure_of_a_call_keeps_the_others():
    with QueueWithWorkers() as pool:
        closures, runner = put_fusable(pool.queue, 3), SteppedRunner()
        pool.start_worker(runner)
        attempt = runner.next_attempt()
        assert pool.queue.cancel_one(closures[1])
        assert [*map(attempt.scope.spares, range(3))] == [True, False, True]
        assert is_cancelled(closures[1]) and not closures[2].settled


def test_one_that_finishes_while_it_is_being_cancelled_keeps_its_result(queue, monkeypatch):
    monkeypatch.setattr(TIMINGS, "cancel_wait", PATIENCE)
    closure = put(queue)
    queue.dispatcher.get_call(0)
    cancelling = Background(queue.cancel_one, closure).blocked()
    queue.dispatcher.report([closure], CallReport(["result"]))
    assert cancelling.result() is False and closure.get() == "result"


@pytest.mark.parametrize("broken", ["add", "take", "finish"])
def test_a_fault_in_scheduling_strands_nothing(monkeypatch, broken):
    def fail(*args, **kwargs):
        raise Boom

    with QueueWithWorkers() as pool:
        scheduler = scheduler_of(pool.queue)
        source = put(pool.queue, lambda: 1)
        closures = [source, put(pool.queue, lambda: 2, inputs=[source])]
        with monkeypatch.context() as patch:
            patch.setattr(scheduler if broken == "finish" else scheduler.ready, broken, fail)
            pool.start_worker(CallingRunner())
            with pytest.raises(Boom):
                pool.queue.wait(PATIENCE)
        assert all(closure.settled for closure in closures)
        assert put(pool.queue, lambda: 3).get(PATIENCE) == 3


def test_no_wake_up_is_lost_among_many_kinds_of_closure():
    placements = [Placement(), GPU, *map(Placement, range(4)), Placement(prefer=2)]
    with eager_switching(), QueueWithWorkers() as pool:
        for worker in range(4):
            pool.queue.workers.declare(worker, ResourceAmounts.of({"gpu": worker % 2}))
            pool.start_worker(CallingRunner())
        for turn in range(300):
            with pool.queue.barrier.limit(pool.queue.barrier.finished_steps + turn % 3) as limit:
                chosen = placements[turn % 7 :][:3]
                closures = [put(pool.queue, int, placement=each) for each in chosen]
                pool.queue.barrier.move(limit, limit.limit + 1)
            pool.queue.wait(PATIENCE)
            for closure, (pin, prefer, needs) in zip(closures, chosen, strict=True):
                assert closure.worker in ((1, 3) if needs.items else range(4))
                assert pin in (None, closure.worker) and prefer in (None, closure.worker)
