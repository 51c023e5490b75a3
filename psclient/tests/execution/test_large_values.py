"""Large values travel in chunks, and one past the limit is refused without harm to any worker."""

import numpy as np
import pytest
import tensorflow as tf

from psclient.rpc import large_tensors
from psclient.tests.support import LIMIT, queued_together, states, warm_up

pytestmark = [
    pytest.mark.shared_client,
    pytest.mark.filterwarnings("ignore:.*is not a tf.function"),
]
# It takes no memory until it is copied.
HUGE = np.broadcast_to(np.float32(1), [1 << 29])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(large_tensors, "CHUNK_BYTES", 1000)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(3003, dtype=np.float32).reshape(7, 11, 39),
        np.arange(4001) % 3 == 0,
        np.arange(999, dtype=np.uint32),
        np.array([[b"\0" * n, b"%d" % n] for n in range(99)], object),
        np.array(b"x" * 5000, object),
    ],
    ids=lambda array: f"{array.dtype}{array.ndim}",
)
def test_values_arrive_whole_by_way_of_chunks(client, small_chunks, array):
    echo = tf.function(lambda x: (tf.size(x), x), autograph=False)
    first = client.schedule(echo, (array,))
    values = first, client.schedule(echo, (first[1],)), client.schedule(echo, (client.put(array),))
    for size, echoed in client.fetch(values):
        assert size == array.size
        np.testing.assert_array_equal(echoed, array)
    np.testing.assert_array_equal(first.get()[1].numpy(), array)


def test_a_large_array_may_be_filled_again_wherever_it_starts(client, small_chunks):
    add_up, values = tf.function(lambda x: tf.reduce_sum(x), autograph=False), []
    buffer = np.ones(1016, np.float32)
    with queued_together(client):
        for start in range(16):  # TensorFlow may share memory that is aligned to 64 bytes
            array = buffer[start : start + 1000]
            values += [client.schedule(add_up, (each,)) for each in (array, client.put(array))]
        buffer[:] = 0
    assert client.fetch(values) == [1000] * 32


def test_large_results_in_a_fused_call(solo, small_chunks):
    client, numbers = solo(), tf.function(lambda n: tf.range(n), autograph=False)
    warm_up(client, numbers, (tf.constant(1),))
    with queued_together(client):
        values = {n: client.schedule(numbers, (tf.constant(n),)) for n in (3, 900, 0, 700, 2)}
    assert all(value.fetch(LIMIT).tolist() == [*range(n)] for n, value in values.items())


def test_an_argument_past_the_limit_is_refused_by_name(client, monkeypatch):
    def pair(small, rows):
        return small

    for fn in (tf.function(pair, input_signature=[tf.TensorSpec(None)] * 2), pair):
        with pytest.raises(ValueError, match=r"argument 'rows' of pair is too large.*2 GiB"):
            client.schedule(fn, (np.float32(1), HUGE))
    with pytest.raises(ValueError, match="given to put is too large"):
        client.put({"rows": HUGE})
    monkeypatch.setattr(large_tensors, "LIMIT_BYTES", 1000)
    with pytest.raises(ValueError, match="argument 'rows' of pair is too large: that makes 1,200"):
        client.schedule(tf.function(pair), (tf.zeros([150]), tf.constant("x" * 600)))


def test_a_result_past_the_limit(connect, cluster):
    client = connect(cluster, on_error="continue")

    @tf.function
    def zeros(n):
        return tf.zeros([n], tf.int8)

    with pytest.raises(ValueError, match=r"result of zeros is too large.*2 GiB"):
        client.schedule(zeros, (1 << 31,))
    value = client.schedule(zeros, (tf.constant(2**31 - 1),))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"In zeros: .*result is too large"):
        value.fetch(LIMIT)
    assert value.attempts == 1 and set(states(client).values()) == {"live"}


def test_the_result_of_a_plain_callable_past_the_limit(client, monkeypatch):
    monkeypatch.setattr(large_tensors, "LIMIT_BYTES", 1000)
    client.schedule(lambda: tf.zeros([251]))
    with pytest.raises(ValueError, match="result of <lambda> is too large"):
        client.join(LIMIT)
