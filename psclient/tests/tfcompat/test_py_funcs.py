"""How TensorFlow finds the function of a Python op, and ends a dataset that has state."""

import numpy as np
import pytest
import tensorflow as tf

from psclient.tfcompat import error_texts
from psclient.tfcompat.data import py_funcs


def test_a_python_op_finds_its_function_by_a_token():
    @tf.function
    def call():
        return tf.raw_ops.PyFunc(input=[tf.constant(2)], token="doubling", Tout=[tf.int32])[0]

    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        call()
    assert error_texts.says_no_python_function(raised.value.message, "doubling")
    assert not error_texts.says_no_python_function(raised.value.message, "double")

    def double(number):
        return np.int32(2 * number)

    py_funcs.register("doubling", double)
    assert call() == 4


def test_a_stateful_dataset_is_closed_when_its_iterator_is_freed():
    closed = tf.Variable(0)
    dataset = py_funcs.stateful_dataset(
        tf.constant(3),
        lambda argument: argument + 1,
        lambda state: 10 * state,
        lambda state: closed.assign_add(state),
        tf.TensorSpec([], tf.int32),
    )
    iterator = iter(dataset)
    assert (next(iterator), closed.numpy()) == (40, 0)
    del iterator
    assert closed.numpy() == 4
