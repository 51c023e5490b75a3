"""The private ways to read tensors and cancel calls still work as `eager` expects."""

import numpy as np
import pytest
import tensorflow as tf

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
