"""A plain callable has the guarantees of a traced function."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.support import LIMIT, Latch, counter, queued_together, until, until_live

pytestmark = [
    pytest.mark.shared_client,
    pytest.mark.filterwarnings("ignore:.*is not a tf.function"),
]


def test_arguments_are_copied_and_checked_at_the_call(client):
    array, listed = np.zeros(2), [1]
    with queued_together(client):
        value = client.schedule(lambda a, b: (a.sum(), len(b)), (array,), {"b": listed})
        array += 1
        listed.append(2)
    assert value.fetch(LIMIT) == (0, 1)
    with pytest.raises(TypeError, match=r"do not fit <lambda>.*'b'"):
        client.schedule(lambda a, b: a, (1,))


def test_functions_that_it_calls_give_their_usual_results(client):
    count = counter(client)
    add = tf.function(lambda n: {"sum": count.assign_add(n), "rows": tf.ragged.range([1, 2])})
    numbers = tf.function(lambda: iter(tf.data.Dataset.range(5, 9)))
    square = tf.function(lambda x: x * x)

    def work():
        x = tf.constant(3.0)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = square(x)
        added = add(next(numbers()))
        return added["sum"], added["rows"].to_list(), tape.gradient(y, x)

    assert client.schedule(work).fetch(LIMIT) == (5, [[0], [0, 1]], 6)


def test_a_cancellation_stops_a_python_loop_of_ops(client):
    count = counter(client)

    def add_for_ever():
        while True:
            count.assign_add(1)

    value = client.schedule(add_for_ever)
    until(lambda: count.numpy() > 0)
    client.cancel_all()
    assert value.cancelled() and client.status().workers[value.worker].state == "live"


def test_a_function_that_it_calls_writes_nothing_after_a_cancellation(client):
    latch = Latch(client, busy=True)
    for attempt in range(1, 6):
        client.schedule(lambda: latch.wait())
        until(lambda attempt=attempt: latch.arrivals.numpy() == attempt)
        client.cancel_all()
        spins = latch.spins.numpy()
        client.schedule(lambda: 0).fetch(LIMIT)
        assert latch.spins.numpy() == spins


def test_python_that_does_not_stop_is_given_up_after_kill_timeout(connect, servers):
    client = connect(servers.cluster(workers=1), kill_timeout=0.2)
    count, began, release, left = counter(client), *(threading.Event() for _ in range(3))

    def stuck():
        try:
            began.set()
            release.wait()
            count.assign_add(1)
        finally:
            left.set()

    value = client.schedule(stuck, timeout=0.5)
    with pytest.raises(tf.errors.DeadlineExceededError):
        client.join(LIMIT)
    assert began.is_set() and value.done()
    release.set()
    assert left.wait(LIMIT)
    until_live(client, 0)
    assert client.schedule(lambda: count + 0).fetch(LIMIT) == 0


def test_it_cannot_take_the_pending_error_or_wait_for_itself(client):
    began, seen = threading.Event(), []

    def poll():
        began.set()
        while not seen:
            try:
                client.done()
            except ZeroDivisionError as error:
                seen.append(error)

    client.schedule(poll, worker=0)
    assert began.wait(LIMIT)
    client.schedule(lambda: 1 / 0, worker=1)
    with pytest.raises(ZeroDivisionError):
        client.join(LIMIT)
    assert seen
    client.schedule(client.join)
    with pytest.raises(RuntimeError, match="would wait for itself"):
        client.join(LIMIT)
