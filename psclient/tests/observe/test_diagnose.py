"""Each bottleneck, built on a real cluster."""

import time

import pytest
import tensorflow as tf

import psclient
from psclient.observe import diagnosis as checks
from psclient.tests.sleeping import sleep
from psclient.tests.support import queued_together, until, worker_index


def busy_for(seconds):
    """A step of a known length, whatever else the machine is doing."""
    end = tf.timestamp() + tf.cast(seconds, tf.float64)
    while tf.timestamp() < end:
        sleep(end - tf.timestamp())


def slow_numbers():
    return tf.data.Dataset.range(20).map(lambda n: (tf.function(busy_for)(0.01), n)[1])


def run(client, step, count, *args, **options):
    with queued_together(client):
        for _ in range(count):
            client.schedule(step, args, **options)
    client.join()


def assert_diagnosis(client, bottleneck, evidence):
    diagnosis = client.diagnose()
    assert diagnosis.bottleneck == bottleneck, diagnosis
    assert evidence in diagnosis.evidence and diagnosis.advice in str(diagnosis)


def test_a_healthy_job_is_told_to_grow_only_if_the_ps_tasks_have_room(client, monkeypatch):
    assert_diagnosis(client, None, "Only 0 calls")
    with client.strategy.scope():
        weights = [tf.Variable(tf.zeros([64, 64])) for _ in range(2)]
    batches = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.counter().prefetch(9)))

    @tf.function
    def step(batches):
        next(batches)
        busy_for(0.2)  # so long that round trips matter little, even on a busy machine
        for each in weights:
            each.assign_add(each * 0)

    def advice(ps_limit, machine_limit):
        """The limits are moved, since a test cannot decide how busy this machine is."""
        monkeypatch.setattr(checks, "_BUSY_PS_SHARE", ps_limit)
        monkeypatch.setattr(checks, "_FULL_MACHINE_SHARE", machine_limit)
        return client.diagnose().advice

    for _ in range(2):
        run(client, step, 20, batches)
    assert_diagnosis(client, None, "40 steps")
    until(lambda: run(client, step, 20, batches) or "not known" not in advice(9, 9))
    assert "More workers should help" in advice(9, 9)
    assert "More workers" not in advice(9, 0) and "no CPU to spare" in advice(9, 0)
    assert "More workers" not in advice(0, 9)
    assert_diagnosis(client, "busy ps", "% of its")


def test_a_plain_ps_is_not_said_to_have_room(connect, servers):
    client = connect(servers.cluster(workers=1))
    run(client, tf.function(lambda: busy_for(0.2)), 20)
    assert_diagnosis(client, None, "20 steps")
    assert "not known" in client.diagnose().advice and "More" not in client.diagnose().advice


def test_closures_that_are_queued_but_do_not_run(client):
    with queued_together(client):
        client.schedule(tf.function(lambda: tf.constant(1)))
        stalled = client.diagnose(seconds=1e-6)
    assert stalled.bottleneck == "stalled" and "holds 1 closure." in stalled.evidence


def test_a_loop_that_waits_for_each_step(client):
    step = tf.function(lambda: busy_for(0.005))
    for _ in range(30):
        client.schedule(step).fetch()
    assert_diagnosis(client, "empty queue", "100% of the calls")


def test_a_loop_that_does_long_work_of_its_own_after_each_join(connect, cluster):
    client, step = connect(cluster, fuse=False), tf.function(lambda: busy_for(0.05))
    for _ in range(4):
        began = time.monotonic()
        run(client, step, 4)
        busy_for(3 * (time.monotonic() - began))
    assert_diagnosis(client, "empty queue", "50% of the calls")


def test_it_looks_further_back_if_the_steps_are_slow(solo):
    run(client := solo(fuse=False), tf.function(lambda: busy_for(0.2)), 8)
    found = checks.bottleneck(client._queue.journal, [0], client._membership, 0.3)
    assert found.advice != checks.ASK_AGAIN


def test_retracing(client):
    @tf.function
    def double(n):
        return 2 * tf.constant(n)

    client.fetch([client.schedule(double, (n,)) for n in range(12)])
    assert_diagnosis(client, "retracing", "double was traced 1")


@pytest.mark.parametrize("way", ["schedule", "run_epoch"])
def test_slow_input(client, way):
    if way == "schedule":
        numbers = iter(client.create_per_worker_dataset(lambda: slow_numbers().repeat()))
        run(client, tf.function(lambda numbers: next(numbers)), 160, numbers)
    else:  # with shards so long that the gaps between them matter little, even on a busy machine
        data = psclient.ShardedDataset(range(4), lambda _: slow_numbers().repeat(5))
        client.run_epoch(lambda n: n, data)
    assert_diagnosis(client, "input", "waiting for the next batch")


def test_a_straggler(client):
    run(client, tf.function(lambda: busy_for(0.08 if worker_index() == 1 else 0.005)), 200)
    assert_diagnosis(client, "straggler", "Worker 1 takes")


def test_one_ps_with_most_of_the_traffic(client):
    with client.strategy.scope():
        _, table = tf.Variable(0.0), tf.Variable(tf.zeros([1000, 1000]))
    run(client, tf.function(lambda: tf.reduce_sum(table.assign_add(table * 2)[0])), 40)
    assert_diagnosis(client, "hot ps", "/job:ps/task:1 carries about 100%")


def test_round_trips(connect, cluster):
    client = connect(cluster, fuse=False)
    run(client, tf.function(lambda: tf.constant(1)), 400)
    assert_diagnosis(client, "round trips", "1.0 steps in a call")


def test_work_that_is_pinned_to_one_worker(client):
    run(client, tf.function(lambda: busy_for(0.03)), 20, worker=0)
    assert_diagnosis(client, "idle workers", "Closures were queued")
