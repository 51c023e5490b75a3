"""Workers that die, freeze and return, on plain TensorFlow servers and with real signals."""

import json
import os
import signal
import time

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.rpc import tensors
from psclient.tests.support import (
    LIMIT,
    Latch,
    call_sizes,
    counter,
    in_background,
    queued_together,
    run_python,
    states,
    until,
    until_live,
    warm_up,
    worker_index,
)
from psclient.timings import TIMINGS


@tf.function
def take(batches):
    return next(batches), worker_index()


def numbers(client):
    return iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(10**9)))


def test_killed_between_closures_and_rebuilt_on_return(connect, servers):
    client = connect(servers.cluster(workers=1))
    with client.strategy.scope():
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 2], [10, 12]), 11)
    batches = numbers(client)
    step = tf.function(lambda batches: table.lookup(tf.cast(next(batches), tf.int32)))
    fetched, unfetched = client.schedule(step, (batches,)), client.schedule(step, (batches,))
    assert fetched.fetch() == 10
    client.join()
    servers.kill("worker", 0)
    later = client.schedule(step, (batches,))
    until(lambda: states(client) == {0: "lost"})
    assert client.fetch([fetched, unfetched]) == [10, 11] and not later.done()
    servers.start("worker", 0)
    assert later.fetch(LIMIT) == 12
    client.join()


def test_killed_during_a_closure(connect, servers):
    client = connect(servers.cluster())
    latch = Latch(client)
    (value,) = latch.occupy()
    victim = value.worker
    servers.kill("worker", victim)
    until(lambda: latch.arrivals.numpy() == 2)
    latch.open()
    assert (value.fetch(LIMIT), value.attempts) == (1 - victim, 2)
    client.join()


def test_killed_while_building_its_dataset(connect, servers):
    client = connect(servers.cluster(workers=1))
    latch = Latch(client)

    def slow_to_build():
        return tf.data.Dataset.from_tensors(latch.wait() + 5).repeat()

    value = client.schedule(take, (iter(client.create_per_worker_dataset(slow_to_build)),))
    until(lambda: latch.arrivals.numpy() == 1)
    servers.restart("worker", 0)
    until(lambda: latch.arrivals.numpy() == 2)
    latch.open()
    assert value.fetch(LIMIT) == (5, 0)
    client.join()


@pytest.mark.default_timings
def test_frozen_while_the_main_thread_traces_and_then_thawed(connect, servers):
    client = connect(servers.cluster())
    latch, batches = Latch(client, busy=True), numbers(client)
    (value,) = latch.occupy()
    victim = value.worker
    servers.freeze("worker", victim)
    frozen_at = time.monotonic()
    while latch.arrivals.numpy() < 2:
        assert time.monotonic() - frozen_at < LIMIT
        tf.function(lambda: tf.constant(1)).get_concrete_function()
    assert states(client)[victim] == "lost"
    servers.thaw("worker", victim)
    until_live(client, 0, 1)
    client.cancel_all()
    spins = latch.spins.numpy()
    client.remove_worker(1 - victim)
    assert client.schedule(take, (batches,)).fetch(LIMIT) == (0, victim)
    assert latch.spins.numpy() == spins  # the call that it was frozen in has been stopped too


def test_a_busy_worker_is_not_taken_for_a_frozen_one(connect, servers, monkeypatch):
    """Every thread that serves its requests is blocked, for longer than a freeze is put up with."""
    monkeypatch.setattr(TIMINGS, "worker_silence", 1.5)
    client = connect(servers.cluster(workers=1))

    @tf.function
    def spin(until):
        while tf.timestamp() < until:
            pass

    warm_up(client, spin, (np.float64(0),))
    end = tf.constant(time.time() + 3.5, tf.float64)
    channel, concrete = (
        client._membership.of_job("worker")[0].channel,
        spin.get_concrete_function(end),
    )
    value = client.schedule(spin, (end,))
    jams = [
        in_background(channel.call, concrete, [tensors.encode(end)]) for _ in range(os.cpu_count())
    ]
    until(lambda: channel.identity(0.5) is None)
    assert channel.problem() is None
    assert (value.fetch(LIMIT), value.attempts) == (None, 1)
    assert [jam.result(LIMIT) for jam in jams] == [[]] * len(jams)


def test_all_killed_and_one_returning(connect, servers):
    client = connect(servers.cluster(workers=3), max_attempts=2)
    latch = Latch(client)
    values = latch.occupy(3)
    for index in range(3):
        servers.freeze("worker", index)
    for index in range(3):
        servers.kill("worker", index)
    until(lambda: set(states(client).values()) == {"lost"})
    latch.open()
    servers.start("worker", 2)
    client.join(LIMIT)
    assert client.fetch(values) == [2, 2, 2]


def test_a_worker_that_is_down_at_the_start(connect, servers):
    client = connect(servers.cluster(down=[0]))
    batches = numbers(client)
    assert states(client) == {0: "lost", 1: "live"}
    assert client.schedule(take, (batches,)).fetch(LIMIT) == (0, 1)
    servers.start("worker", 0)
    until_live(client, 0, 1)
    latch = Latch(client)
    values = latch.occupy(2)
    latch.open()
    assert sorted(client.fetch(values)) == [0, 1]
    assert client.schedule(take, (batches,)).fetch(LIMIT) in [(1, 1), (0, 0)]


def test_a_kill_repeats_one_call_at_most(connect, servers):
    client = connect(servers.cluster())
    with client.strategy.scope():
        runs = tf.Variable(tf.zeros([3000], tf.int32))

    @tf.function
    def step(i):
        runs.scatter_nd_add([[i]], [1])

    with call_sizes(client) as sizes:
        values = [client.schedule(step, (np.int32(i),)) for i in range(3000)]
        values[500].fetch(LIMIT)
        servers.kill("worker", 0)
        client.join(LIMIT)
    retried = {i for i, value in enumerate(values) if value.attempts > 1}
    assert runs.numpy().min() == 1 and len(retried) <= max(sizes)
    assert set(np.flatnonzero(runs.numpy() > 1)) <= retried


def test_a_closure_that_kills_its_workers_fails_alone(connect, servers):
    client = connect(servers.cluster(workers=1), max_attempts=2)
    count = counter(client)

    def kill(i):
        if i == 3:
            servers.restart("worker", 0)
        return i

    step = tf.function(lambda i: count.assign_add(tf.py_function(kill, [i], tf.int64)))
    warm_up(client, step, (np.int64(0),))
    with call_sizes(client) as sizes:
        with queued_together(client):
            values = [client.schedule(step, (np.int64(i),)) for i in range(6)]
            values[0]._closure.stats.seconds = 1e-3
        with pytest.raises(
            psclient.WorkerLostError, match=r"lost 2 workers.*/job:worker/task:0 at"
        ):
            client.join(LIMIT)
    assert sizes[0] == 6
    assert [value.exception() for value in values[:3]] == [None] * 3
    assert isinstance(values[3].exception(), psclient.WorkerLostError)
    assert values[4].cancelled() and values[5].cancelled()


def test_too_few_workers_for_too_long(connect, servers):
    spec = servers.cluster()
    client = connect(spec, min_workers=2, worker_timeout=0.5)
    Latch(client).occupy()
    servers.kill("worker", 1)
    for wait in (client.join, lambda: client.schedule(take, (numbers(client),))):
        with pytest.raises(
            psclient.ClusterUnavailableError, match=f"task:1 at {spec['worker'][1]}"
        ):
            wait()
    servers.start("worker", 1)
    assert client.add_worker(spec["worker"][1]) == 1
    assert client.schedule(take, (numbers(client),)).fetch(LIMIT)[0] == 0


@pytest.mark.default_timings
def test_close_does_not_wait_for_a_frozen_worker(connect, servers):
    client = connect(servers.cluster(workers=1))
    (value,) = Latch(client).occupy()
    servers.freeze("worker", 0)
    client.close()
    assert value.cancelled()


CONNECTED_FIRST = """
import json, sys, warnings
import tensorflow as tf, psclient
from psclient.tests.support import Latch, freeze_process, until

spec, pids = map(json.loads, sys.argv[1:])
cluster = tf.train.ClusterSpec({job: list(tasks.values()) for job, tasks in spec.items()})
strategy = tf.distribute.ParameterServerStrategy(
    tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc"))
with warnings.catch_warnings(record=True) as caught:
    client = psclient.Client(strategy)
assert any("keepalive" in str(warning.message) for warning in caught)
latch = Latch(client)
(value,) = latch.occupy()
victim = value.worker
freeze_process(pids[victim])
until(lambda: latch.arrivals.numpy() == 2)
latch.open()
assert value.fetch() == 1 - victim
until(lambda: len(tf.config.list_logical_devices("CPU")) == 3)
print(client.schedule(tf.function(lambda: tf.constant(7))).fetch())
"""


@pytest.mark.slow
def test_a_strategy_connected_without_keepalive_warns_and_survives_a_freeze(servers):
    spec = servers.cluster()
    pids = [servers.pid("worker", index) for index in (0, 1)]
    assert run_python(CONNECTED_FIRST, json.dumps(spec), json.dumps(pids), warm=True).strip() == "7"


def test_a_local_cluster_restarts_a_worker(client, cluster):
    batches, pid = numbers(client), cluster.pid("worker", 0)
    os.kill(pid, signal.SIGKILL)
    until(lambda: cluster.pid("worker", 0) != pid)
    client.remove_worker(1)
    assert client.schedule(take, (batches,)).fetch(LIMIT) == (0, 0)


def test_a_dataset_that_kills_its_worker_fails_the_closures_that_need_it(connect, servers):
    client = connect(servers.cluster(workers=1), max_attempts=2)

    def deadly():
        servers.restart("worker", 0)
        return tf.constant(1) + 1

    with pytest.raises(psclient.InputError, match="lost 2 times while it built"):
        client.schedule(tf.function(tf.identity), (client.create_per_worker_resource(deadly),))
    assert client.schedule(tf.function(worker_index)).fetch(LIMIT) == 0
