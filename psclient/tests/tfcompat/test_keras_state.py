"""What psclient assumes of where Keras 3 keeps state."""

import keras
import pytest
import tensorflow as tf

from psclient.tfcompat import keras_state


@pytest.mark.parametrize(("name", "count"), [("adam", 2), ("adagrad", 1), ("ftrl", 2), ("sgd", 0)])
def test_each_slot_is_paired_with_its_variable(name, count):
    variables = [keras.Variable("zeros", (2,), name=name) for name in ("first", "second")]
    optimizer = keras.optimizers.get(name)
    optimizer.build(variables)
    pairs = keras_state.slots_of(optimizer)
    assert len(pairs) == 2 * count
    assert all(slot.name.startswith(variable.name) for variable, slot in pairs)


def test_the_storage_of_a_keras_variable_is_a_tensorflow_one():
    stored = keras_state.storage_of(keras.Variable(1.0))
    assert isinstance(stored, tf.Variable) and keras_state.storage_of(stored) is stored
