"""Cancelling one closure in each phase, timeouts, and carrying on after an error."""

import logging

import psutil
import pytest
import tensorflow as tf

import psclient
from psclient.tests.support import (
    LIMIT,
    Latch,
    call_sizes,
    counter,
    queued_together,
    until,
    until_live,
    warm_up,
)
from psclient.values.remote_value import closure_of

QUOTA = {"memory": 1000}
one = tf.function(lambda *ignored: tf.constant(1))


@pytest.fixture
def client(solo):
    client = solo()
    client.add_worker(client.status().workers[0].address, resources=QUOTA)
    return client


def assert_cancelled_and_free(client, *values):
    for value in values:
        assert value.cancelled() and not value.cancel()
        assert isinstance(value.exception(), psclient.FunctionRetryableError)
    client.join(LIMIT)
    status = client.status()
    assert (status.queued, status.inflight, status.workers[0].memory_used) == (0, 0, 0)
    assert client.schedule(one, resources=QUOTA).fetch(LIMIT) == 1


@pytest.mark.parametrize("phase", ["waiting for an argument", "queued", "waiting for quota"])
def test_before_dispatch(client, phase):
    latch = Latch(client)
    running = client.schedule(latch.wait, resources=QUOTA)
    until(latch.arrivals.numpy)
    assert client.status().workers[0].memory_used == 1000
    args = (running,) if "argument" in phase else ()
    value = client.schedule(one, args, resources=QUOTA if "quota" in phase else None)
    dependant, other = client.schedule(one, (value,)), client.schedule(one)
    assert value.cancel()
    latch.open()
    assert_cancelled_and_free(client, value, dependant)
    assert client.fetch([running, other]) == [0, 1] and value.attempts == 0


def test_running(client):
    latch = Latch(client, busy=True)
    numbers = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(9)))
    read = tf.function(lambda numbers: next(numbers))
    assert client.schedule(read, (numbers,)).fetch() == 0
    value = client.schedule(latch.wait, resources=QUOTA)
    dependant, other = client.schedule(one, (value,)), client.schedule(read, (numbers,))
    until(latch.spins.numpy)
    assert value.cancel()
    assert_cancelled_and_free(client, value, dependant)
    spins = latch.spins.numpy()
    assert other.fetch() == 1 and latch.spins.numpy() == spins


@pytest.mark.parametrize("victim", [1, 3])
def test_inside_a_fused_call(client, victim):
    """Closure 1 is running, and closure 3 has not started."""
    latch = Latch(client, busy=True)
    with client.strategy.scope():
        runs = tf.Variable([0] * 6)

    @tf.function
    def step(i):
        runs.scatter_add(tf.IndexedSlices(1, i))
        if i == 1:
            latch.wait()
        return i

    warm_up(client, step, (tf.constant(5),))
    with call_sizes(client) as sizes:
        with queued_together(client):
            values = [client.schedule(step, (tf.constant(i),)) for i in range(5)]
            closure_of(values[0]).stats.seconds = 1e-3
        until(latch.spins.numpy)
        assert values[victim].cancel()
        if victim != 1:
            latch.open()
        assert_cancelled_and_free(client, values.pop(victim))
    assert sizes[0] == 5 and runs.numpy()[:5].tolist() == [1, 1, 1, victim != 3, 1]
    assert [(value.fetch(), value.attempts) for value in values] == [
        (i, 1) for i in range(5) if i != victim
    ]


def test_a_gentle_cancel_keeps_an_iterators_position(client, monkeypatch):
    monkeypatch.setattr("psclient.execution.runner._LEAST_GRACE", LIMIT)  # however slow the machine
    latch = Latch(client, busy=True)
    numbers = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(9).map(abs)))
    step = tf.function(lambda numbers: next(numbers) + latch.wait())
    value = client.schedule(step, (numbers,))
    until(latch.spins.numpy)
    assert value.cancel()
    latch.open()
    assert_cancelled_and_free(client, value)
    assert client.schedule(step, (numbers,)).fetch() == 1


def test_short_steps_that_are_cancelled_at_random_moments_read_each_record_once(
    client, monkeypatch
):
    monkeypatch.setattr("psclient.execution.runner._LEAST_GRACE", LIMIT)  # however slow the machine
    numbers = iter(client.create_per_worker_dataset(lambda: tf.data.Dataset.range(10**6).map(abs)))
    with client.strategy.scope():
        reads = tf.Variable([0] * 1000)

    @tf.function
    def step(numbers):
        record = next(numbers)
        reads.scatter_add(tf.IndexedSlices(1, record))
        return record

    warm_up(client, step, (numbers,))
    values = []
    for turn in range(20):
        values += [client.schedule(step, (numbers,)) for _ in range(20)]
        value = values[-1 - turn]
        assert value.cancel() == value.cancelled()
    client.join()
    kept = [value for value in values if not value.cancelled()]
    assert {value.attempts for value in kept} == {1}
    last = int(client.schedule(step, (numbers,)).fetch(LIMIT))
    records = client.fetch(kept)
    assert len(set(records)) == len(kept) and max(records) < last
    # A cancelled step may have run, so its record is counted on the ps and not in its result.
    assert reads.numpy().tolist() == [1] * (last + 1) + [0] * (999 - last)


@pytest.mark.parametrize("owned", [True, False])
def test_a_stuck_kernel_is_escalated(connect, cluster, servers, owned):
    client = connect(cluster if owned else servers.cluster(workers=2), kill_timeout=0.5)
    started, before = counter(client), cluster.pid("worker", 0)

    @tf.function
    def stuck(size):
        with tf.control_dependencies([started.assign_add(1)]):
            return tf.linalg.svd(tf.random.normal([size, size]))[0]

    runs = warm_up(client, stuck, (tf.constant(2),)) + 4
    with queued_together(client):
        values = [client.schedule(stuck, (tf.constant(n),), worker=0) for n in (2, 2, 2, 3000)]
        for _ in range(60):  # so that all four are within one worker's share
            client.schedule(one, worker=1, priority=-1)
        closure_of(value := values[3]).stats.seconds = 1e-3
    until(lambda: started.numpy() == runs)
    server = psutil.Process(before if owned else servers.pid("worker", 0))
    begun = sum(server.cpu_times())
    until(lambda: sum(server.cpu_times()) > begun + 0.5)  # by when it is in the SVD
    assert value.cancel()
    client.join(LIMIT)
    assert client.schedule(one, worker=1).fetch(LIMIT) == 1 and started.numpy() == runs
    if owned:
        assert client.schedule(one, worker=0).fetch(LIMIT) == 1
        until_live(client, 0, 1)
        assert cluster.pid("worker", 0) != before


def test_a_timeout_counts_from_the_start_of_the_attempt(client):
    latch = Latch(client)
    (running,) = latch.occupy()
    late = client.schedule(latch.wait, timeout=0.2)
    with pytest.raises(TimeoutError):
        late.fetch(0.4)
    other = client.schedule(one)
    assert running.cancel()
    with pytest.raises(tf.errors.DeadlineExceededError, match="timeout=0.2 s") as caught:
        client.join(LIMIT)
    assert late.exception() is caught.value and not late.cancelled()
    assert_cancelled_and_free(client, other)
    assert client.schedule(one, timeout=LIMIT).fetch() == 1


@pytest.mark.parametrize("fuse", [True, False])
def test_with_continue_only_the_bad_closure_fails(connect, cluster, caplog, fuse):
    client = connect(cluster, on_error="continue", fuse=fuse)
    with client.strategy.scope():
        runs = tf.Variable([0] * 101)

    @tf.function
    def step(i):
        runs.scatter_add(tf.IndexedSlices(1, i))
        tf.debugging.assert_none_equal(i, 42)
        return i

    warm_up(client, step, (tf.constant(100),))
    with call_sizes(client) as sizes, caplog.at_level(logging.ERROR):
        with queued_together(client):
            values = [client.schedule(step, (tf.constant(i),)) for i in range(100)]
            dependant = client.schedule(step, (values[42],))
        client.join()
    assert (max(sizes) > 1) == fuse and caplog.text.count("the others carry on") == 1
    assert isinstance(values.pop(42).exception(), tf.errors.InvalidArgumentError)
    assert isinstance(dependant.exception(), psclient.InputError)
    good = [i for i in range(100) if i != 42]
    assert client.fetch(values) == good and (runs.numpy()[good] == 1).all()


def test_with_continue_a_ps_failure_is_still_raised(servers, connect):
    client = connect(servers.cluster(workers=1), on_error="continue")
    Latch(client).occupy()
    servers.kill("ps", 0)
    with pytest.raises(psclient.ParameterServerFailureError):
        client.join(LIMIT)
