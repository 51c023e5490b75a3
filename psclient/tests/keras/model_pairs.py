"""The same model twice: once on the cluster, and once in plain Keras to compare it with."""

import keras
import numpy as np

import psclient

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(100, 4)).astype("float32")
Y = (X[:, :1] + X[:, 1:2] > 0).astype("float32")
WEIGHTS = RANDOM.uniform(0.5, 2, 100).astype("float32")
IN_ORDER = {"shuffle": False, "verbose": 0}


def dense(optimizer="sgd", *hidden, kind=keras.Sequential, **compile):
    model = kind([keras.Input((4,)), *hidden, keras.layers.Dense(1, "sigmoid")])
    model.compile(optimizer, "binary_crossentropy", **compile)
    return model


def on_cluster(client, make):
    keras.utils.set_random_seed(1)
    with client.strategy.scope():
        model = make()
    return model, psclient.keras.Trainer(model, client)


def model_pair(client, make, eager=False):
    """The local model, the cluster's, and the trainer of that.

    For a few steps, a local model that is `eager` costs less than one that is traced.
    """
    keras.utils.set_random_seed(1)
    local = make()
    local.run_eagerly = eager
    return local, *on_cluster(client, make)


def assert_close(actual, expected):
    keras.tree.assert_same_structure(actual, expected)
    for ours, theirs in zip(*map(keras.tree.flatten, (actual, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-6)


def assert_same_fit(client, make, *data, eager=False, **options):
    local, model, trainer = model_pair(client, make, eager)
    expected = local.fit(*data, **IN_ORDER, **options).history
    assert_close(trainer.fit(*data, **IN_ORDER, **options).history, expected)
    assert_close(model.get_weights(), local.get_weights())
    return local, model, trainer


class Hooks(keras.callbacks.Callback):
    """Records the training batches' hooks, and calls `action(batch)` at each."""

    def __init__(self, action=lambda batch: None):
        self.batches, self.logs, self._action = [], [], action

    def on_train_batch_end(self, batch, logs):
        self.batches.append(batch)
        self.logs.append(logs)
        self._action(batch)


def line(optimizer, loss="mse", **options):
    layer = keras.layers.Dense(1, kernel_initializer="ones", **options)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(optimizer, loss)
    return model


def counting(optimizer=None, **options):
    """Returns a model whose bias has a gradient of -1 in every batch."""
    return line(optimizer or keras.optimizers.SGD(1.0), lambda _, predicted: -predicted, **options)
