"""`RemoteValue`, and values as arguments of later closures."""

import asyncio
import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.support import LIMIT, Latch, queued_together, until

pytestmark = pytest.mark.shared_client


@tf.function
def stats(x):
    return {"loss": tf.reduce_sum(x), "parts": (x[0], tf.ragged.range(x))}


@tf.function
def add_one(x):
    return x + 1


@tf.function
def inverse(x):
    return tf.debugging.check_numerics(1 / x, "no inverse")


def test_fetch_gives_numpy_and_get_gives_local_tensors(client):
    value = client.schedule(add_one, (np.float32(1),))
    assert isinstance(value, tf.distribute.coordinator.RemoteValue)
    assert type(value.fetch()) is np.float32 and value.exception() is None
    assert "/job:chief" in value.get().device and value.get() == 2
    assert repr(value) == "<RemoteValue finished>"
    assert client.fetch({"a": [value, 5], "b": None}) == {"a": [2, 5], "b": None}


def test_parts_of_the_outputs(client):
    value = client.schedule(stats, (np.int32([2, 1]),))
    first, rows = value["parts"]
    assert (value["loss"].fetch(), first.fetch()) == (3, 2)
    assert rows.get().to_list() == [[0, 1], [0]]
    with pytest.raises(KeyError, match="not among the outputs"):
        value["lost"]
    with pytest.raises(IndexError):
        value["parts"][2]
    with pytest.raises(TypeError, match="unpacked"):
        _, _ = value


def test_values_as_arguments(client):
    value = client.schedule(stats, (np.int32([2, 1]),))
    whole = tf.function(lambda s, extra: s["loss"] + tf.size(s["parts"][1]) + extra["n"])
    assert client.schedule(whole, (value,), {"extra": {"n": value["loss"]}}).fetch() == 9
    chained = value["loss"]
    for _ in range(50):
        chained = client.schedule(add_one, (chained,))
    assert chained.fetch() == 53
    with pytest.raises(TypeError, match="'x' does not fit"):
        client.schedule(add_one.get_concrete_function(tf.TensorSpec([], tf.float32)), (chained,))


def test_a_closure_holds_no_worker_while_it_waits_for_an_argument(client):
    latch = Latch(client)
    (slow,) = latch.occupy()
    dependant = client.schedule(add_one, (slow,))
    assert client.schedule(add_one, (np.int32(1),)).fetch(LIMIT) == 2
    assert not dependant.done() and client.status().queued == 1
    latch.open()
    assert dependant.fetch() == slow.fetch() + 1


def test_input_error_before_and_after_the_argument_fails(client):
    with queued_together(client):
        bad = client.schedule(inverse, (np.float32(0),))
        early = client.schedule(add_one, (client.schedule(add_one, (bad,)),))
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.join()
    late = client.schedule(add_one, (bad,))
    with pytest.raises(psclient.InputError, match="no inverse"):
        client.join()
    for value in (early, late):
        assert isinstance(value.exception(), psclient.InputError)
        assert value.exception().__cause__ is bad.exception()


@pytest.mark.filterwarnings("ignore:.*not a tf.function")
def test_plain_callables_take_values_but_cannot_feed_a_trace(client):
    value = client.schedule(lambda x: x * 10, (client.schedule(add_one, (np.int32(1),)),))
    assert value.fetch() == 20
    with pytest.raises(ValueError, match="plain callable"):
        client.schedule(add_one, (value,))


def test_callbacks_may_use_the_client_and_may_fail(client):
    latch, seen = Latch(client), []
    (value,) = latch.occupy()
    value.add_done_callback(lambda _: 1 / 0)
    value.add_done_callback(lambda v: seen.append(client.schedule(add_one, (v,)).fetch()))
    latch.open()
    client.join()
    assert seen == [value.fetch() + 1]
    value.add_done_callback(seen.append)
    assert seen[1] is value


def test_await(client):
    async def main():
        good = [client.schedule(add_one, (np.int32(i),)) for i in range(3)]
        assert await asyncio.gather(*good) == [1, 2, 3]
        with pytest.raises(tf.errors.InvalidArgumentError):
            await client.schedule(inverse, (np.float32(0),))
        return True

    assert asyncio.run(main())


def test_wait_and_as_completed(client):
    latch = Latch(client)
    (slow,) = latch.occupy()
    fast = client.schedule(add_one, (np.int32(1),))
    both = [slow, fast, fast]
    assert psclient.wait(both, return_when=concurrent.futures.FIRST_COMPLETED) == ({fast}, {slow})
    assert psclient.wait(both, timeout=0.01).not_done == {slow}
    with pytest.raises(TimeoutError):
        list(psclient.as_completed(both, timeout=0.01))
    arrivals = psclient.as_completed(both)
    assert next(arrivals) is fast
    latch.open()
    assert list(arrivals) == [slow]
    bad = client.schedule(inverse, (np.float32(0),))
    assert bad in psclient.wait([bad], return_when="FIRST_EXCEPTION").done
    with pytest.raises(ValueError, match="return_when"):
        psclient.wait(both, return_when="SOME")
    with pytest.raises(ValueError, match="Only RemoteValues"):
        psclient.wait([1])


@pytest.mark.parametrize("settled_already", [False, True])
@pytest.mark.parametrize("method", ["schedule", "join", "done"])
def test_a_callback_cannot_take_the_pending_error(client, method, settled_already):
    bad = tf.function(lambda: tf.debugging.check_numerics(float("nan"), "bad"))
    good = tf.function(lambda: 1)
    args, met = [good.get_concrete_function()] * (method == "schedule"), []

    def callback(_):
        with pytest.raises(tf.errors.InvalidArgumentError) as raised:
            getattr(client, method)(*args)
        met.append(raised.value)

    with queued_together(client):
        value = client.schedule(bad)
        if not settled_already:
            value.add_done_callback(callback)
    value.exception(LIMIT)
    if settled_already:
        value.add_done_callback(callback)
    until(lambda: met)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        client.join(LIMIT)
    client.join(LIMIT)
