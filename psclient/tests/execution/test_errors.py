"""The first error cancels everything, is raised once, and leaves silence."""

import os
import random
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.core.support import CtrlC
from psclient.tests.support import LIMIT, Latch, counter, in_background, is_waiting, until

pytestmark = pytest.mark.shared_client
RACES = int(os.environ.get("RACES", "40"))


@tf.function
def fail():
    tf.debugging.check_numerics(tf.random.uniform([]) / 0.0, "boom")


@tf.function
def one():
    return tf.constant(1)


def test_an_error_stops_an_endless_loop_with_no_further_call(client):
    latch = Latch(client)
    (endless,) = latch.occupy()
    bad = client.schedule(fail)
    cancellation = endless.exception(LIMIT)
    assert isinstance(cancellation, psclient.FunctionRetryableError) and endless.cancelled()
    assert isinstance(cancellation, tf.errors.CancelledError)
    assert cancellation.__cause__ is bad.exception() and not bad.cancelled()
    assert "Please reschedule the function." in str(cancellation)


def test_the_error_names_the_users_line(client):
    error = client.schedule(fail).exception(LIMIT)
    assert "In fail: boom" in str(error) and "tf.debugging.check_numerics(" in str(error)
    assert "psclient_" not in str(error)


def test_an_error_on_a_ps_begins_with_its_cause(client):
    with client.strategy.scope():
        table = tf.Variable([1.0, 2.0])

    @tf.function
    def look_up(row):
        return table.sparse_read(row)

    for _ in range(50):  # how many parts of the call report it is a race
        error = client.schedule(look_up, args=(tf.constant([7]),)).exception(LIMIT)
        assert error.message.startswith("In look_up: indices[0] = 7 is not in [0, 2)")
        assert "table.sparse_read(row)" in error.message
        with pytest.raises(tf.errors.InvalidArgumentError):
            client.join()


@pytest.mark.parametrize("call", ["schedule", "join", "done"])
def test_each_error_is_raised_once_and_then_cleared(client, call):
    arguments = (one,) if call == "schedule" else ()
    for _ in range(3):
        error = client.schedule(fail).exception(LIMIT)
        with pytest.raises(tf.errors.InvalidArgumentError) as raised:
            getattr(client, call)(*arguments)
        assert raised.value is error
        assert client.done()
        assert client.schedule(one).fetch() == 1


def test_fetch_prefers_the_real_error_and_clears_nothing(client):
    (endless,) = Latch(client).occupy()
    bad = client.schedule(fail)
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="boom"):
            client.fetch({"a": endless, "b": bad})
    with pytest.raises(tf.errors.InvalidArgumentError, match="boom"):
        client.join()


def test_a_users_own_unavailable_error_is_not_taken_for_a_lost_worker(client):
    def unavailable():
        raise tf.errors.UnavailableError(None, None, "my database")

    with pytest.warns(UserWarning):
        value = client.schedule(unavailable)
    with pytest.raises(tf.errors.UnavailableError, match="my database"):
        client.join()
    assert value.attempts == 1


@pytest.mark.slow
@pytest.mark.timeout(60 + 3 * RACES)
@pytest.mark.parametrize("kind", ["endless", "slow ps kernel", "two ps tasks"])
def test_races_of_error_against_dispatch(connect, cluster, kind):
    client = connect(cluster)
    with client.strategy.scope(), tf.device("/job:ps/task:0"):
        matrix = tf.Variable(tf.random.normal([500, 500]))
    counts = sorted([counter(client), counter(client)], key=lambda count: count.device)
    near = next(count for count in counts if count.device == matrix.device)
    assert counts[0].device != counts[1].device

    def write():
        if kind == "slow ps kernel":
            with tf.device(matrix.device):
                return near.assign_add(1 + tf.cast(tf.reduce_sum(matrix @ matrix) > 1e30, tf.int64))
        return min_of([count.assign_add(1) for count in (counts if kind != "endless" else [near])])

    @tf.function
    def endless(batches):
        while write() + next(batches)[0] > 0:
            pass

    def pipeline():
        return tf.data.Dataset.range(10**12).map(lambda x: x + 1).batch(2).prefetch(2)

    batches = iter(client.create_per_worker_dataset(pipeline))
    chance, settled = random.Random(kind), [0, 0]
    for _ in range(RACES):
        # Read again after a whole race's set-up, by when a straggling write would have landed.
        assert client.schedule(one).fetch() == 1
        assert [count.numpy() for count in counts] == settled
        closures = [(endless, (batches,)), (fail, ())]
        chance.shuffle(closures)
        with pytest.raises(tf.errors.InvalidArgumentError, match="boom"):
            client.schedule(*closures[0])
            time.sleep(chance.choice([0, 0.002, 0.01]) * chance.random())  # the race's handicap
            client.schedule(*closures[1])
            client.join(LIMIT)
        settled = [count.numpy() for count in counts]
        with tf.device(matrix.device):
            tf.reduce_sum(matrix @ matrix).numpy()  # as long as a straggling kernel would take
    assert [count.numpy() for count in counts] == settled and sum(settled) > 0
    take = tf.function(lambda batches: next(batches))
    assert all(
        len(b) == 2 for b in client.fetch([client.schedule(take, (batches,)) for _ in range(50)])
    )


def min_of(tensors):
    return tf.reduce_min(tf.stack(tensors))


def test_join_waits_for_a_py_function_that_is_running(client):
    count, entered, proceed = counter(client), threading.Event(), threading.Event()

    def write_late():
        entered.set()
        assert proceed.wait(LIMIT)
        return count.assign_add(1)

    late = client.schedule(tf.function(lambda: tf.py_function(write_late, [], tf.int64)))
    assert entered.wait(LIMIT)
    client.schedule(fail).exception(LIMIT)
    with pytest.raises(TimeoutError):
        client.join(timeout=0.3)
    proceed.set()
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.join()
    assert count.numpy() == 1 and late.done()


def test_cancel_all_is_not_an_error(client):
    latch = Latch(client, busy=True)
    values = [*latch.occupy(2), client.schedule(one)]
    client.cancel_all()
    spins = latch.spins.numpy()
    assert all(value.cancelled() and value.exception().__cause__ is None for value in values)
    client.join()
    assert client.schedule(one).fetch() == 1 and latch.spins.numpy() == spins


def test_a_timeout_on_waiting_changes_nothing(client):
    latch = Latch(client)
    (value,) = latch.occupy()
    for wait in (client.join, value.fetch, value.exception):
        with pytest.raises(TimeoutError):
            wait(timeout=0.01)
    latch.open()
    client.join()
    assert value.fetch() in (0, 1)


def test_leaving_with_joins_and_an_exception_cancels(connect, cluster):
    with pytest.raises(tf.errors.InvalidArgumentError), connect(cluster) as client:
        client.schedule(fail)
    with pytest.raises(KeyError), connect(cluster) as client:
        (value,) = Latch(client).occupy()
        raise KeyError
    assert value.cancelled()


WAITS = {
    "schedule": lambda client, value: client.schedule(one),
    "join": lambda client, value: client.join(),
    "fetch": lambda client, value: value.fetch(),
    "fetch of a structure": lambda client, value: client.fetch([value]),
    "exception": lambda client, value: value.exception(),
    "wait": lambda client, value: psclient.wait([value]),
    "as_completed": lambda client, value: list(psclient.as_completed([value])),
}


def blocked(solo):
    """A client whose worker is busy and whose queue is full."""
    client = solo(max_queued=1)
    latch = Latch(client)
    latch.occupy()
    return client, latch, client.schedule(one)


@pytest.mark.parametrize("wait", WAITS)
def test_close_ends_each_kind_of_wait(solo, wait):
    client, _, value = blocked(solo)
    threads = []
    waiter = in_background(
        lambda: threads.append(threading.current_thread()) or WAITS[wait](client, value)
    )
    until(lambda: threads and is_waiting(threads[0]))
    client.close()
    error = waiter.exception(LIMIT)
    assert value.cancelled()
    if wait == "schedule":
        assert "closed" in str(error)
    elif wait in ("join", "fetch", "fetch of a structure"):
        assert isinstance(error, psclient.FunctionRetryableError)
    else:
        assert error is None


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_each_kind_of_wait(solo, wait):
    client, latch, value = blocked(solo)
    main = threading.main_thread()

    def interrupt():
        until(lambda: begun and is_waiting(main))
        ctrl_c.press()

    begun = False
    with CtrlC() as ctrl_c:
        interrupter = in_background(interrupt)
        with pytest.raises(KeyboardInterrupt):
            begun = True
            WAITS[wait](client, value)
        interrupter.result(LIMIT)
    latch.open()
    client.join()
    assert value.fetch() == np.int32(1)
