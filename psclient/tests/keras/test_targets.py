"""Batches with and without a target."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient import ShardedDataset
from psclient.tests.keras.model_pairs import X, Y, assert_close, dense, model_pair, on_cluster


class Delegating(keras.Sequential):
    def train_step(self, batch):
        return super().train_step(batch)


def test_a_batch_with_no_target(client):
    model, trainer = on_cluster(client, lambda: dense(metrics=["accuracy"]))
    columns = ShardedDataset.from_arrays({"age": X, "clicked": Y}, 50)
    labelled = ShardedDataset.from_arrays((X, Y), 50)
    for call in (
        lambda: trainer.fit(columns),
        lambda: trainer.fit(columns, class_weight={0: 2.0}),
        lambda: trainer.fit(labelled, validation_data=columns),
        lambda: trainer.fit(X),
        lambda: trainer.evaluate(columns),
        lambda: trainer.evaluate(tf.data.Dataset.from_tensors((X,))),
        lambda: on_cluster(client, lambda: dense(kind=Delegating))[1].fit(X),
    ):
        with pytest.raises(ValueError, match=r"have no target.*label=.*\.map"):
            call()
    trainer.fit(labelled, verbose=0)
    assert model.optimizer.iterations.numpy() == 2


class Penalty(keras.layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return super().compute_loss(x, x, y_pred, sample_weight)


class OwnSteps(keras.Sequential):
    def train_step(self, x):
        return super().train_step((x, x))

    def test_step(self, x):
        return super().test_step((x, x))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (keras.Sequential, {}),
        (OwnLoss, {"loss": "mse"}),
        (OwnSteps, {"loss": "mse", "metrics": ["mae"]}),
    ],
    ids=["add_loss", "compute_loss", "train_step"],
)
def test_models_that_need_no_target(solo, kind, options):
    def make():
        model = kind([keras.Input((4,)), keras.layers.Dense(4), Penalty()])
        model.compile("adam", **options)
        return model

    local, _, trainer = model_pair(solo(), make, eager=True)
    data, batches = (
        ShardedDataset.from_arrays(X, 25),
        tf.data.Dataset.from_tensor_slices(X).batch(25),
    )
    assert_close(
        trainer.fit(data, validation_data=data, verbose=0).history,
        local.fit(batches, validation_data=batches, verbose=0).history,
    )


def test_columns_and_a_label_train_as_in_local_keras(solo):
    def make():
        inputs = {
            "price": keras.Input((1,), name="price"),
            "item": keras.Input((), dtype="int32", name="item"),
            "age": keras.Input((1,), name="age"),
        }
        item = keras.layers.Embedding(7, 2)(inputs["item"])
        joined = keras.layers.Concatenate()([inputs["price"], inputs["age"], item])
        model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(joined))
        model.compile(
            "sgd", "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC(name="auc")]
        )
        return model

    local, model, trainer = model_pair(solo(), make, eager=True)
    counts = np.arange(100)
    columns = {
        "price": X[:, 0],
        "item": counts % 7,
        "age": counts % 3,
        "unused": counts.astype(str),
    }
    rows = columns, Y[:, 0].astype("int64")
    data = ShardedDataset.from_arrays(rows, 20)
    batches = tf.data.Dataset.from_tensor_slices(rows).batch(20)
    options = {"class_weight": {0: 1.0, 1: 3.0}, "verbose": 0}
    assert_close(
        trainer.fit(data, validation_data=data, **options).history,
        local.fit(batches, validation_data=batches, **options).history,
    )
    assert_close(model.get_weights(), local.get_weights())
    assert_close(trainer.predict(data, verbose=0), local.predict(batches, verbose=0))
