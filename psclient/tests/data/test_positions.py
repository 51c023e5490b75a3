"""The positions in shards, and the closures that carry shards."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psclient.core.closure import Closure
from psclient.core.outcome import CallReport
from psclient.data.positions import ShardPositions
from psclient.tests.core.support import is_cancelled, make_queue, validate


@settings(derandomize=True, database=None, deadline=None)
@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=8), chance=st.randoms())
def test_every_batch_is_acknowledged_once_through_any_restarts(sizes, chance):
    positions, seen = ShardPositions(len(sizes), seed=1), []
    while positions.remaining():
        shard = chance.choice(positions.remaining())
        start = positions.position(shard)
        end = min(sizes[shard], start + chance.randint(1, 4))
        seen += [(shard, batch) for batch in range(start, end)]
        positions.acknowledge(shard, end - start, finished=end == sizes[shard])
        positions = ShardPositions.from_json(json.loads(json.dumps(positions.to_json())))
    assert sorted(seen) == [(shard, i) for shard, size in enumerate(sizes) for i in range(size)]
    assert (positions.batches, positions.finished_count) == (sum(sizes), len(sizes))
    with pytest.raises(AssertionError):
        positions.acknowledge(0, 1, finished=True)


def test_shuffling_is_seeded_and_differs_each_epoch():
    def orders(seed):
        positions = ShardPositions(20, seed)
        return [(positions.remaining(), positions.next_epoch())[0] for _ in range(3)]

    assert orders(None) == [list(range(20))] * 3
    assert orders(0) == orders(0) != orders(1)
    assert len({tuple(order) for order in orders(0)}) == 3
    assert all(sorted(order) == list(range(20)) for order in orders(0))


def queue_with_a_job():
    queue, job = make_queue(max_attempts=2), Closure()
    queue.dispatcher.attach(0)
    queue.dispatcher.attach(1)
    queue.put(job)
    queue.dispatcher.report(
        queue.dispatcher.get_call(0, 0), CallReport(steps=7, has_more_steps=True)
    )
    validate(queue)
    return queue, job


def test_a_job_with_more_to_do_waits_for_its_worker_until_that_leaves():
    queue, job = queue_with_a_job()
    assert queue.barrier.finished_steps == 7 and queue.dispatcher.get_call(1, 0) == []
    queue.dispatcher.detach(0)
    assert queue.dispatcher.get_call(1, 0) == [job]
    queue.dispatcher.report([job], CallReport([None], steps=2))
    assert queue.barrier.finished_steps == 9 and queue.done()


def test_progress_clears_a_jobs_losses():
    queue, job = queue_with_a_job()
    for _ in range(3):
        queue.dispatcher.report(queue.dispatcher.get_call(0, 0), CallReport(lost="gone"))
        queue.dispatcher.report(
            queue.dispatcher.get_call(0, 0), CallReport(steps=1, has_more_steps=True)
        )
    assert not job.settled


def test_cancelling_a_job_leaves_other_closures_alone():
    queue, job = queue_with_a_job()
    other = Closure()
    queue.put(other)
    queue.cancel([job])
    validate(queue)
    assert is_cancelled(job) and queue.dispatcher.get_call(0, 0) == [other]
