"""Priorities, placement, large values and quota, on real servers."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.support import (
    LIMIT,
    Latch,
    counter,
    in_background,
    loopback_bytes,
    states,
    until,
    until_live,
    worker_index,
)

MB = 1 << 20


@tf.function
def which_worker(*values):
    return worker_index() + 0 * sum(tf.size(value, tf.int64) for value in values)


total = tf.function(lambda x: tf.reduce_sum(x))


def ones(megabytes):
    return np.ones(int(megabytes * MB) // 4, np.float32)


def declare_resources(client, worker, **resources):
    client.add_worker(client.status().workers[worker].address, resources=resources)


def memory_used(client):
    return [worker.memory_used for worker in client.status().workers.values()]


def test_five_priorities_run_in_order_after_one_is_cancelled_and_one_is_raised(solo):
    client = solo()
    latch, turns = Latch(client), counter(client)
    take_turn = tf.function(lambda: turns.assign_add(1))
    (running,) = latch.occupy()
    values = {priority: client.schedule(take_turn, priority=priority) for priority in range(5)}
    assert values.pop(3).cancel()
    values[1].set_priority(9.5)
    running.set_priority(-1)
    latch.open()
    assert client.fetch(values) == {1: 1, 4: 2, 2: 3, 0: 4}


def test_worker_prefer_and_resources(client):
    declare_resources(client, 1, SSD=2)
    assert client.status().workers[1].resources == {"ssd": 2}
    for options, worker in [({"worker": 0}, 0), ({"worker": 1}, 1), ({"resources": {"ssd": 2}}, 1)]:
        assert (
            client.fetch([client.schedule(which_worker, **options) for _ in range(9)])
            == [worker] * 9
        )
    assert [client.schedule(which_worker, prefer=w).fetch() for w in (1, 0, 0, 1)] == [1, 0, 0, 1]

    latch = Latch(client)
    client.schedule(latch.wait, worker=0)
    until(latch.arrivals.numpy)
    assert client.schedule(which_worker, prefer=0).fetch(LIMIT) == 1
    latch.open()


def test_a_demand_that_no_worker_meets_raises_from_schedule(client):
    declare_resources(client, 1, memory="1 MiB")
    has = "Worker 0 has no resources. Worker 1 has memory=1,048,576."
    with pytest.raises(psclient.NoMatchingWorkerError, match=f'"gpu".*{has}'):
        client.schedule(which_worker, resources={"gpu": 1})
    with pytest.raises(psclient.NoMatchingWorkerError, match='"memory"'):
        client.schedule(which_worker, (ones(2),), worker=1)
    with pytest.raises(psclient.NoMatchingWorkerError, match='"memory"'):
        client.put(ones(2), worker=1)
    with pytest.raises(psclient.NoMatchingWorkerError, match="worker 5"):
        client.schedule(which_worker, worker=5)
    assert client.done()


@pytest.mark.parametrize(
    "options",
    [
        {"priority": "high"},
        {"priority": float("nan")},
        {"worker": -1},
        {"prefer": "0"},
        {"worker": 0, "prefer": 1},
        {"resources": ["gpu"]},
        {"resources": {"memory": "lots"}},
        {"timeout": 0},
    ],
)
@pytest.mark.shared_client
def test_a_bad_option_is_named(client, options):
    with pytest.raises(ValueError, match=r"priority|worker|prefer|resources|memory|timeout"):
        client.schedule(which_worker, **options)
    assert client.done()


def test_a_closure_goes_to_most_of_its_bytes_and_elsewhere_when_that_worker_drains(client):
    small, large = client.put(ones(0.1), worker=0), client.put({"x": ones(1)}, worker=1)
    assert [client.schedule(which_worker, (small, large["x"])).fetch() for _ in range(3)] == [
        1,
        1,
        1,
    ]

    latch = Latch(client)
    client.schedule(latch.wait, worker=1)
    until(latch.arrivals.numpy)
    leaving = in_background(client.remove_worker, 1)
    until(lambda: states(client)[1] == "draining")
    assert client.schedule(which_worker, (small, large["x"])).fetch(LIMIT) == 0
    assert client.schedule(which_worker, prefer=1).fetch(LIMIT) == 0
    with pytest.raises(psclient.NoMatchingWorkerError, match="has been removed"):
        client.schedule(which_worker, worker=1)
    latch.open()
    leaving.result(LIMIT)


@pytest.mark.parametrize("origin", ["put", "closure"])
def test_a_large_value_is_sent_once_and_freed_when_it_is_dropped(solo, origin):
    client = solo()
    make = tf.function(lambda: tf.ones([16 * MB]))
    value = client.put(ones(64)) if origin == "put" else client.schedule(make)
    assert client.schedule(total, (value,)).fetch() == 16 * MB
    assert loopback_bytes(lambda v=value: client.schedule(total, (v,)).fetch()) < MB
    assert memory_used(client) == [64 * MB]
    runner = client._membership.of_job("worker")[0].session._runner
    (copy,) = runner.cache.handles.values()

    def server_has_it():
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return runner.channel.run("Size", [copy], T=tf.float32, out_type=tf.int32)

    assert server_has_it()
    del value
    until(lambda: memory_used(client) == [0] and not server_has_it())


@pytest.mark.shared_client
def test_put_takes_a_snapshot_of_any_structure(client):
    array, rows = np.arange(3), tf.ragged.constant([[1], [], [2, 3]])
    value = client.put({"array": array, "rows": rows, "rest": ("text", 1.5, None)})
    array[0] = 9
    assert value.done() and not value.cancel() and value["rest"].fetch() == (b"text", 1.5, None)
    echo = client.schedule(tf.function(lambda given: given), (value,)).get()
    assert echo["array"].numpy().tolist() == [0, 1, 2] and echo["rows"].to_list() == rows.to_list()
    for bad in object(), tf.data.Dataset.range(3):
        with pytest.raises(ValueError, match="put takes tensors"):
            client.put(bad)


def test_quota_evicts_copies_and_sends_a_large_closure_where_it_fits(client):
    declare_resources(client, 0, memory=3 * MB)
    declare_resources(client, 1, memory="8 MiB")
    values = [client.put(ones(1), worker=0) for _ in range(2)]
    assert memory_used(client) == [2 * MB, 0]
    client.schedule(which_worker, worker=0, resources={"memory": 2 * MB}).fetch()
    assert memory_used(client) == [MB, 0]
    assert client.fetch([client.schedule(total, (v,), worker=0) for v in values]) == [MB // 4] * 2
    assert client.fetch([client.schedule(which_worker, (ones(4),)) for _ in range(4)]) == [1] * 4

    make = tf.function(lambda n: {"all": tf.ones([n]), "few": (None, tf.ones([n % 5]))})
    parts = client.schedule(make, (tf.constant(3 * MB),))
    assert client.schedule(total, (parts["few"][1],)).fetch() == 3
    unknown = client.schedule(make, (tf.constant(3 * MB),))["all"]
    with pytest.raises(psclient.NoMatchingWorkerError, match='"memory"'):
        client.schedule(total, (unknown,))
        client.join()


def test_a_lost_worker_loses_no_value_and_is_waited_for_only_so_long(servers, connect):
    client = connect(servers.cluster(workers=2), worker_timeout=3)
    value = client.put(ones(1), worker=1)
    assert client.schedule(which_worker, (value,)).fetch() == 1
    servers.restart("worker", 1)
    assert client.schedule(total, (value,), worker=1).fetch(LIMIT) == MB // 4

    servers.kill("worker", 1)
    until_live(client, 0)
    assert client.schedule(which_worker, (value,), prefer=1).fetch(LIMIT) == 0
    with pytest.raises(psclient.NoMatchingWorkerError, match="task:1 at .* worker_timeout"):
        client.schedule(which_worker, worker=1)
        client.join()
