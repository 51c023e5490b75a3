"""Adding, moving and removing workers while closures run."""

import threading

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.cluster import network
from psclient.rpc.health import ProbedChannel
from psclient.tests.servers import free_address
from psclient.tests.support import (
    LIMIT,
    Latch,
    in_background,
    is_running,
    states,
    until,
    until_live,
    worker_index,
)


@tf.function
def take(batches):
    return next(batches), worker_index()


def test_a_new_worker_gets_the_datasets_and_the_others_keep_their_place(connect, servers):
    client = connect(servers.cluster(workers=1))
    batches = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(100)))
    assert client.schedule(take, (batches,)).fetch() == (0, 0)
    latch = Latch(client)
    (running,) = latch.occupy()
    assert client.add_worker(servers.start("worker", 5)) == 5
    assert client.schedule(take, (batches,)).fetch(LIMIT) == (0, 5)
    client.remove_worker(5)
    latch.open()
    assert client.schedule(take, (batches,)).fetch(LIMIT) == (1, 0)
    assert running.attempts == 1 and states(client) == {0: "live"}


def test_a_worker_comes_back_at_another_address(connect, servers):
    client = connect(servers.cluster(workers=1))
    address = servers.restart("worker", 0, free_address())
    value = client.schedule(tf.function(worker_index))
    assert client.add_worker(address) == 0
    assert value.fetch(LIMIT) == 0 and client.status().workers[0].address == address


@pytest.mark.default_timings
def test_a_resolver_is_asked_where_a_lost_worker_is(connect, servers):
    class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
        def cluster_spec(self):
            return tf.train.ClusterSpec(servers.spec)

    client = connect(Resolver(tf.train.ClusterSpec(servers.cluster(workers=1))))
    servers.restart("worker", 0, free_address())
    assert client.schedule(tf.function(worker_index)).fetch(LIMIT) == 0


def test_draining_lets_the_call_finish(client):
    latch = Latch(client)
    (value,) = latch.occupy()
    index = value.worker
    removal = in_background(client.remove_worker, index)
    until(lambda: states(client)[index] == "draining")
    latch.open()
    removal.result(LIMIT)
    assert (value.fetch(), value.attempts) == (index, 1) and list(states(client)) == [1 - index]


def test_removing_without_draining_moves_the_call(client):
    latch = Latch(client)
    (value,) = latch.occupy()
    index = value.worker
    client.remove_worker(index, drain=False)
    latch.open()
    assert value.fetch(LIMIT) == 1 - index
    client.join()


def test_a_task_that_the_client_is_leaving_is_not_taken_for_restarted(client, monkeypatch):
    found, release_all = {}, ProbedChannel.release_all

    def release_and_probe(channel):  # as the task's watcher may at any moment
        release_all(channel)
        found[channel.task.job, channel.task.index] = channel.problem()

    monkeypatch.setattr(ProbedChannel, "release_all", release_and_probe)
    client.remove_worker(0)
    assert found == {("worker", 0): None}
    client.close()
    assert found == {(job, index): None for job in ("worker", "ps") for index in (0, 1)}


def test_closing_during_a_probe_cuts_no_connection(client, monkeypatch):
    watchers, cut, closed, problem = [], [], threading.Event(), ProbedChannel.problem

    def probe_after_closing(channel):
        if (thread := threading.current_thread()).name == "psclient-watch-ps-0":
            watchers.append(thread)
            closed.wait(LIMIT)
        return problem(channel)

    monkeypatch.setattr(ProbedChannel, "problem", probe_after_closing)
    monkeypatch.setattr(network, "shut_connections_to", cut.append)
    until(lambda: watchers)
    client.close()
    closed.set()
    until(lambda: not watchers[0].is_alive())
    assert not cut


def test_scaling_repeats_nothing(client, cluster):
    with client.strategy.scope():
        runs = tf.Variable(tf.zeros([100_000], tf.int32))

    @tf.function
    def step(i):
        runs.scatter_nd_add([[i]], [1])

    values = []

    def schedule_more():
        values.extend(client.schedule(step, (np.int32(len(values)),)) for _ in range(600))

    try:
        schedule_more()
        cluster.scale(3)
        assert states(client) == {0: "live", 1: "live", 2: "live"}
        pid = cluster.pid("worker", 2)
        while not any(value.worker == 2 for value in values):
            schedule_more()
        cluster.scale(1)
        assert states(client) == {0: "live"} and not is_running(pid)
    finally:
        cluster.scale(2)
    client.join()
    until_live(client, 0, 1)
    assert np.all(runs.numpy()[: len(values)] == 1)


def test_bad_changes_are_refused_and_the_client_carries_on(connect, servers):
    spec = servers.cluster(workers=1)
    client = connect(spec, connect_timeout=1)
    nowhere = free_address()
    with pytest.raises(ValueError, match="host:port"):
        client.add_worker("nonsense")
    with pytest.raises(psclient.ClusterUnavailableError, match=nowhere):
        client.add_worker(nowhere)
    with pytest.raises(ValueError, match="started as /job:ps/task:0, not as a worker"):
        client.add_worker(spec["ps"][0])
    with pytest.raises(ValueError, match=r"no worker 3. The workers are \[0\]"):
        client.remove_worker(3)
    assert client.add_worker(spec["worker"][0]) == 0
    assert client.schedule(tf.function(worker_index)).fetch() == 0


def test_tracing_while_workers_come_and_go(client, cluster):
    def churn():
        for _ in range(15):
            client.remove_worker(1)
            client.add_worker(cluster.spec["worker"][1])

    churning, traces = in_background(churn), 0
    while not churning.done():
        traces += tf.function(lambda: 1, autograph=False)().numpy()
    assert churning.result() is None and traces > 0
