"""The dataset steps give what TensorFlow's own do, without its graph optimizer."""

import pytest
import tensorflow as tf

from psclient.tfcompat.data import dataset_steps


def test_a_dataset_step_is_not_prepared_for_several_devices():
    def elsewhere(n):
        with tf.device("/job:absent"):
            return n + 1

    zero = tf.data.Dataset.range(1)
    assert [*dataset_steps.map_(zero, elsewhere)] == [1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="absent"):
        [*zero.map(elsewhere)]


def test_a_users_function_is_left_to_tensorflow_unless_it_is_plain():
    def branching(n):
        return n + 1 if n > 0 else n  # which needs AutoGraph

    def run(dataset, fn):
        mapped = dataset_steps.users_map(dataset, fn)
        return [*mapped.as_numpy_iterator()], bool(mapped._functions())

    tuned, count = tf.data.Dataset.range(2), tf.Variable(5, dtype=tf.int64)
    untuned = dataset_steps.map_(dataset_steps.untuned(tuned), lambda n: n)
    assert run(untuned, lambda n: n + 1) == ([1, 2], False)
    assert run(tuned, lambda n: n + 1) == ([1, 2], True)
    assert run(untuned, lambda n: n + count) == ([5, 6], True)
    assert run(untuned, branching) == ([0, 2], True)


def test_steps_pass_on_structures_and_state():
    numbers = dataset_steps.flat_map(tf.data.Dataset.range(4), tf.data.Dataset.range)
    sums = dataset_steps.scan(numbers, tf.zeros([], tf.int64), lambda s, n: (s + n, {"sum": s + n}))
    assert [each["sum"] for each in sums.as_numpy_iterator()] == [0, 0, 1, 1, 2, 4]
