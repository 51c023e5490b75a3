"""`evaluate` and `predict` give what local Keras gives, with any number of workers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient import ShardedDataset
from psclient.tests.keras.model_pairs import WEIGHTS, X, Y, assert_close, dense, model_pair


class Worst(keras.Metric):
    """No sum: what a batch does to it depends on the batches before."""

    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        self.worst.assign(tf.maximum(self.worst, tf.reduce_max(tf.abs(y - predicted))))

    def result(self):
        return self.worst


class OwnLogs(keras.Sequential):
    def test_step(self, data):
        return {**super().test_step(data), "last size": tf.shape(data[0])[0]}


def summing():
    sums = (
        keras.metrics.AUC(name="auc"),
        keras.metrics.R2Score(),
        keras.metrics.BinaryIoU(name="iou"),
    )
    return dense("sgd", keras.layers.Dense(3, activity_regularizer="l1"), weighted_metrics=[*sums])


@pytest.mark.parametrize(
    "make",
    [summing, lambda: dense(metrics=[Worst()]), lambda: dense(kind=OwnLogs)],
    ids=["sums", "no sum", "own logs"],
)
@pytest.mark.shared_client
def test_evaluate(client, make):
    local, model, trainer = model_pair(client, make, eager=True)
    expected = local.evaluate(X, Y, 8, 0, WEIGHTS, return_dict=True)
    assert_close(trainer.evaluate(X, Y, 8, 0, WEIGHTS, return_dict=True), expected)
    assert_close(model.get_metrics_result(), local.get_metrics_result())
    assert trainer._steps.metrics_are_sums == (make is summing)
    sharded = ShardedDataset.from_arrays((X, Y, WEIGHTS), 8, shard_size=24, shuffle=True)
    assert_close(trainer.evaluate(sharded, verbose=0, return_dict=True), expected)
    assert sharded.epoch == 0
    data = tf.data.Dataset.from_tensor_slices((X, Y, WEIGHTS)).batch(8).repeat()
    assert_close(
        trainer.evaluate(data, steps=3, verbose=0),
        local.evaluate(X[:24], Y[:24], 8, 0, WEIGHTS[:24]),
    )


@pytest.mark.slow
def test_predict_keeps_the_order(client):
    local, _, trainer = model_pair(
        client, lambda: keras.Sequential([keras.layers.Dense(2, kernel_initializer="ones")])
    )
    x = np.random.default_rng(0).normal(size=(2001, 4)).astype("float32")
    expected = local(x).numpy()

    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 21

        def __getitem__(self, index):
            return (x[100 * index : 100 * index + 100],)

    sharded = ShardedDataset.from_arrays(x, 5, shard_size=300, shuffle=True)
    for given in (x, sharded, lambda: tf.data.Dataset.from_tensor_slices(x).batch(5), Rows()):
        predicted = trainer.predict(given, batch_size=5, verbose=0)
        assert type(predicted) is np.ndarray
        assert_close(predicted, expected)
