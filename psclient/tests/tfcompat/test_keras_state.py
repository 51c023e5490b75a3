"""What psclient assumes of where Keras 3 keeps state."""

import keras
import pytest
import tensorflow as tf

from psclient.tfcompat.keras import state as keras_state


@pytest.mark.parametrize(("name", "count"), [("adam", 2), ("adagrad", 1), ("ftrl", 2), ("sgd", 0)])
def test_each_slot_is_paired_with_its_variable(name, count):
    variables = [keras.Variable("zeros", (2,), name=name) for name in ("first", "second")]
    optimizer = keras.optimizers.get(name)
    optimizer.build(variables)
    pairs = keras_state.slots_of(optimizer)
    assert len(pairs) == 2 * count
    assert all(slot.name.startswith(variable.name) for variable, _, slot in pairs)


def test_the_storage_of_a_keras_variable_is_a_tensorflow_one():
    stored = keras_state.storage_of(keras.Variable(1.0))
    assert isinstance(stored, tf.Variable) and keras_state.storage_of(stored) is stored


def test_a_layers_own_state_and_its_attributes_are_found():
    class Tower(keras.Layer):
        def __init__(self):
            super().__init__()
            self.scale = self.add_weight((1,))
            self.tables = {"ad": keras.layers.Embedding(2, 2)}
            self.stack = [keras.layers.Dense(1)]
            self.seeds, self.mean = keras.random.SeedGenerator(), keras.metrics.Sum()

    tower = Tower()
    places = keras_state.attributes_of(tower)
    own = [places[id(thing)][1:] for thing in keras_state.own_state_of(tower)]
    assert own == [("scale", False), ("tables/ad", False), ("stack", True)]
    incidental = [variable.name for variable in keras_state.incidental_state_of(tower)]
    assert incidental == ["seed_generator_state", "total"]
    layers = tower, tower.tables["ad"], tower.stack[0]
    assert [*map(keras_state.holds_tables, layers)] == [True, True, False]


def test_the_input_of_a_layer_is_found_up_to_the_first_weights():
    ad, user = (keras.Input((1,), name=name) for name in ("ad", "user"))
    first, second, both = (keras.layers.Dense(1) for _ in range(3))
    second(first(ad * 2)), both(ad + user)
    assert keras_state.sole_input_of(first).name == "ad"
    assert keras_state.sole_input_of(second) is keras_state.sole_input_of(both) is None
