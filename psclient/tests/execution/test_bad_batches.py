"""A failed step skips its batch. Only an iterator that is really broken starts again."""

import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.sleeping import sleep
from psclient.tests.support import LIMIT, counter, until

pytestmark = pytest.mark.filterwarnings("ignore:.*is not a tf.function")
Dataset = tf.data.Dataset


def refuse(n, bad):
    with tf.control_dependencies([tf.debugging.assert_none_equal(n, np.int64(bad))]):
        return tf.identity(n)


def outcomes(client, step, dataset_fn, count, *args):
    batches = iter(client.create_per_worker_dataset(dataset_fn))
    values = [client.schedule(step, (batches, *args)) for _ in range(count)]
    return [type(v.exception(LIMIT)).__name__[:3] if v.exception() else v.fetch() for v in values]


# TensorFlow's eager read of an ended iterator raises a second time, from a finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "wrap", [tf.function, lambda fn: fn, lambda fn: lambda b: tf.function(fn)(b)]
)
def test_a_bad_batch_is_skipped_and_the_end_is_the_end(solo, wrap):
    step = wrap(lambda batches: refuse(refuse(batches.get_next(), 1), 3))
    seen = outcomes(solo(on_error="continue"), step, lambda: Dataset.range(4).prefetch(2), 6)
    assert seen == [0, "Inv", 2, "Inv", "Out", "Out"]


def test_a_bad_record_is_skipped_and_the_rest_is_read(solo):
    def numbers():
        return Dataset.from_tensor_slices(["0", "x", "2"]).map(tf.strings.to_number).prefetch(1)

    seen = outcomes(solo(on_error="continue"), tf.function(lambda b: next(b)), numbers, 5)
    assert seen == [0, "Inv", 2, "Out", "Out"]


def test_a_bad_batch_within_a_loop_is_skipped(solo):
    @tf.function
    def two_steps(batches):
        last = tf.constant(-1, tf.int64)
        for _ in tf.range(2):
            last = refuse(next(batches), 2)
        return last

    seen = outcomes(solo(on_error="continue"), two_steps, lambda: Dataset.range(7), 5)
    assert seen == [1, "Inv", 4, 6, "Out"]


def test_an_abort_between_reads_keeps_the_place(solo):
    client = solo(on_error="continue")
    spins = counter(client)

    @tf.function
    def step(batches):
        n = next(batches)
        while n == 1:
            spins.assign_add(1)
        return n

    batches = iter(client.create_per_worker_dataset(lambda: Dataset.range(9).repeat()))
    assert client.schedule(step, (batches,)).fetch(LIMIT) == 0
    stuck = client.schedule(step, (batches,))
    until(lambda: spins.numpy())
    stuck.cancel()
    assert client.schedule(step, (batches,)).fetch(LIMIT) == 2


@pytest.mark.parametrize("reader", ["next", "optional", "plain"])
@pytest.mark.filterwarnings("ignore:.*is not a tf.function")
def test_an_iterator_that_an_abort_has_broken_starts_again(solo, reader):
    client = solo(on_error="continue")
    arrived = counter(client)

    def wait(n):
        end = tf.timestamp() + 0.15
        while tf.timestamp() < end:
            n += sleep(0.01)  # which gives 0
        return n

    @tf.function
    def step(batches):
        arrived.assign_add(1)
        return next(batches)

    batches = iter(
        client.create_per_worker_dataset(lambda: Dataset.range(3).map(wait).prefetch(1).repeat())
    )
    client.schedule(step, (batches,)).fetch(LIMIT)
    reading = client.schedule(step, (batches,))
    until(lambda: arrived.numpy() == 2)
    reading.cancel()
    read = {
        "next": step,
        "optional": tf.function(lambda batches: batches.get_next_as_optional().get_value()),
        "plain": lambda batches: next(batches, -1),
    }[reader]
    assert set(client.fetch([client.schedule(read, (batches,)) for _ in range(5)])) == {0, 1, 2}
