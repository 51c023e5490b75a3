"""Models and data that do not follow the common pattern."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.keras.model_pairs import (
    X,
    Y,
    assert_close,
    assert_same_fit,
    dense,
    model_pair,
    on_cluster,
)

pytestmark = pytest.mark.shared_client


class Autoencoder(keras.Model):
    """It has no `call`, and only its step knows what a batch is."""

    def __init__(self):
        super().__init__()
        self.net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        self.compile("adam")

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            error = tf.reduce_mean((self.net(batch["x"]) - batch["x"]) ** 2)
        self.optimizer.apply(tape.gradient(error, self.net.weights), self.net.weights)
        return {"error": error}


def test_a_model_with_only_a_step(solo):
    assert_same_fit(solo(), Autoencoder, {"x": X}, epochs=2, eager=True)


def test_epochs_that_end_just_where_a_dataset_of_unknown_size_does(client):
    model, trainer = on_cluster(client, dense)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True).batch(25)
    trainer.fit(data, epochs=3, steps_per_epoch=4, verbose=0)
    assert model.optimizer.iterations.numpy() == 12


def test_a_py_dataset_hears_of_each_pass_and_its_threads_end(client):
    class Batches(keras.utils.PyDataset):
        ends = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return X[index::4], Y[index::4]

        def on_epoch_end(self):
            self.ends += 1

    _, trainer = on_cluster(client, dense)
    training, validation = Batches(workers=2), Batches()
    trainer.fit(training, validation_data=validation, epochs=3, verbose=0)
    assert training.ends == validation.ends == 3
    assert not [thread for thread in threading.enumerate() if "_run" in thread.name]


def test_an_optional_input_left_out(client):
    class First(keras.layers.Layer):
        def call(self, a, b=None):
            return a

    def make():
        inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((4,), name="b", optional=True)}
        model = keras.Model(inputs, keras.layers.Dense(1)(First()(**inputs)))
        model.compile("sgd", "mse")
        return model

    model, trainer = on_cluster(client, make)
    trainer.fit({"a": X, "b": None}, Y, verbose=0)
    assert model.optimizer.iterations.numpy() == 4


def test_a_metric_from_outside_the_scope_is_refused_before_any_step(client):
    outsider = keras.metrics.AUC()
    model, trainer = on_cluster(client, lambda: dense(metrics=[outsider]))
    with pytest.raises(ValueError, match="auc.* is not on a parameter server"):
        trainer.fit(X, Y, verbose=0)
    assert model.optimizer.iterations.numpy() == 0


def test_the_loss_scale_grows_even_if_workers_have_jumped_its_count(solo):
    def make():
        inner = keras.optimizers.SGD()
        return dense(keras.optimizers.LossScaleOptimizer(inner, 1.0, dynamic_growth_steps=20))

    model, trainer = on_cluster(solo(), make)
    trainer.fit(X, Y, verbose=0)
    model.optimizer.step_counter.assign(20)
    trainer.fit(X, Y, verbose=0)
    assert model.optimizer.dynamic_scale.numpy() == 2


def test_adding_a_row_to_a_matrix_loses_nothing(client):
    with client.strategy.scope():
        counts = keras.Variable(np.zeros((2, 3), "float32"))
    add = tf.function(lambda: counts.assign_add(tf.ones(3))[0, 0])
    for _ in range(400):
        client.schedule(add)
    client.join()
    assert (counts.numpy() == 400).all()


def test_an_optional_input(solo):
    class Either(keras.layers.Layer):
        def call(self, a, b=None):
            return a if b is None else a + b

        def compute_output_shape(self, a_shape):
            return a_shape

    def make():
        a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b", optional=True)
        model = keras.Model({"a": a, "b": b}, keras.layers.Dense(1)(Either()(a, b)))
        model.compile("sgd", "mse")
        return model

    local, model, trainer = model_pair(solo(), make, eager=True)
    trainer.fit((({"a": X, "b": None}, Y) for _ in range(3)), verbose=0)
    local.fit({"a": X, "b": 0 * X}, Y, len(X), epochs=3, verbose=0)
    assert_close(model.get_weights(), local.get_weights())
