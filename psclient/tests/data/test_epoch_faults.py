"""`run_epoch` on machines that come and go."""

import json

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.records import BATCH, Census, spans
from psclient.tests.support import LIMIT, in_background, python, until, until_live


@pytest.mark.slow
def test_workers_killed_frozen_added_and_drained(connect, servers):
    client = connect(servers.cluster(workers=3))
    sizes = [3000, 0, 2500, 10, 3000, 1500]
    census, steps = Census(client, sum(sizes)), []
    queue, report = client._queue, client._queue.dispatcher.report
    queue.dispatcher.report = lambda call, outcome: (
        steps.append(outcome.steps or 0),
        report(call, outcome),
    )

    faults = [
        lambda: servers.kill("worker", 0),
        lambda: servers.freeze("worker", 1),
        lambda: client.add_worker(servers.start("worker", 3)),
        lambda: client.remove_worker(2),
    ]

    # Each fault strikes when a hold has let the epoch get so far, and the epoch then moves on.
    with queue.barrier.limit(0) as hold:
        epoch = in_background(client.run_epoch, census.step, spans(sizes))
        for number, fault in enumerate(faults, 1):
            queue.barrier.move(hold, 500 * number)
            until(lambda number=number: queue.barrier.finished_steps > 500 * number - 300)
            fault()
    census.check(epoch.result(LIMIT), sizes)
    until_live(client, 3)
    # Two workers were lost, each in one call: a run of neighbouring batches, like those reported.
    repeats = census.seen.numpy() - 1
    assert np.maximum(np.diff(repeats, prepend=0), 0).sum() <= 2
    assert repeats.sum() <= 2 * BATCH * max(*steps, 500 // 2)


def test_recover_resumes_in_mid_epoch(connect, servers, tmp_path):
    client = connect(servers.cluster())
    sizes = [500, 500, 500]
    census, data = Census(client, sum(sizes)), spans(sizes, shuffle=True)
    client.checkpoint(tmp_path, every=100, seen=census.seen, data=data)
    with client._queue.barrier.limit(175):
        epoch = in_background(client.run_epoch, census.step, data)
        until(lambda: client._queue.barrier.finished_steps >= 150)
        servers.restart("ps", 0)
    with pytest.raises(psclient.ParameterServerFailureError):
        epoch.result(LIMIT)
    client.recover()
    assert 0 < census.seen.numpy().sum() < 150 * BATCH
    census.check(client.run_epoch(census.step, data), sizes)
    assert census.seen.numpy().max() == 1


JOB = """
import json, sys, psclient
from psclient.tests.records import Census, spans

client = psclient.Client(json.loads(sys.argv[1]))
census, data = Census(client, 6000), spans([2000] * 3, shuffle=True)
client.checkpoint(sys.argv[2], every=400, seen=census.seen, data=data)
with client._queue.barrier.limit(700):
    client.run_epoch(census.step, data, progress=lambda now: print(now.batches, flush=True))
"""


@pytest.mark.slow
def test_a_killed_job_restarts_from_its_checkpoint(client, cluster, tmp_path):
    with python(JOB, json.dumps(cluster.spec), tmp_path) as job:
        try:
            assert any(int(line) >= 600 for line in job.stdout)
        finally:
            job.kill()
    sizes = [2000] * 3
    census, data = Census(client, 6000), spans(sizes, shuffle=True)
    assert client.checkpoint(tmp_path, seen=census.seen, data=data).restore()
    assert 0 < tf.reduce_sum(census.seen) < 6000
    census.check(client.run_epoch(census.step, data), sizes)
    assert census.seen.numpy().max() == 1
