"""The private ways to read tensors and cancel calls still work as `eager` expects."""

import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.support import LIMIT, in_background
from psclient.tfcompat import eager


@pytest.mark.parametrize("value", [1.5, [[1, 2, 3]], b"text\0", [b"a", b""]])
def test_the_private_accessors_agree_with_the_public_ones(value):
    tensor = tf.constant(value)
    assert isinstance(tensor, eager.EagerTensor)
    assert eager.tensor_type(tensor) == (tensor.dtype.as_datatype_enum, tuple(tensor.shape))
    assert eager.array_view(tensor).tolist() == value


def test_an_array_view_is_not_a_copy():
    tensor = tf.range(100)
    assert np.shares_memory(eager.array_view(tensor), eager.array_view(tensor))


def test_a_cancellation_manager_cancels_the_calls_in_its_scope():
    manager, queue = eager.CancellationManager(), tf.queue.FIFOQueue(1, tf.int32, [])
    blocks = tf.function(lambda: queue.dequeue(), autograph=False).get_concrete_function()
    manager.start_cancel()
    with pytest.raises(tf.errors.CancelledError), eager.cancellable_by(manager):
        blocks()


def test_a_check_runs_after_each_eager_op_of_its_thread():
    one, checks = tf.constant(1), []
    with eager.after_each_op(lambda: checks.append(1)):
        one + one
        in_background(lambda: one + one).result(LIMIT)
    one + one
    assert checks == [1]
    with pytest.raises(ZeroDivisionError), eager.after_each_op(lambda: 1 / 0):
        one + one


def test_a_handler_gets_the_function_calls_of_its_thread():
    one, double = tf.constant(1), tf.function(lambda x: 2 * x, autograph=False)
    with eager.function_calls_sent_to(lambda concrete, inputs: inputs):
        assert double(one)[0] is one and double(one)[0] is one
        assert in_background(double, one).result(LIMIT) == 2
    assert double(one) == 2
