"""`EarlyStopping(restore_best_weights=True)` with a model that is too large for the client."""

import gc
import os
import signal

import keras
import numpy as np
import pytest

import psclient
from psclient.keras import best_weights
from psclient.tests.support import loopback_bytes

IDS = np.arange(64)


class Scripted(keras.callbacks.Callback):
    """Makes the second epoch the best, and notes what the model predicts after each."""

    def __init__(self, after_epoch=lambda epoch: None):
        super().__init__()
        self.outputs, self._after_epoch = {}, after_epoch

    def on_epoch_end(self, epoch, logs):
        logs["score"], self.outputs[epoch] = abs(epoch - 1), self.model(np.arange(400)).numpy()
        self._after_epoch(epoch)


def fit(client, scripted, before=lambda model: None, rows=400):
    with client.strategy.scope():
        ids, layers = keras.Input((), dtype="int64"), keras.layers
        tables = layers.Embedding(rows, 16, "ones"), psclient.keras.DynamicEmbedding(4, 300)
        joined = layers.BatchNormalization()(layers.Concatenate()([each(ids) for each in tables]))
        (model := keras.Model(ids, layers.Dense(1)(joined))).compile("adam", "mse")
    before(model)
    stopping = keras.callbacks.EarlyStopping("score", 0, 2, mode="min", restore_best_weights=True)
    batches = ((IDS + 64 * (n % 6), IDS % 2) for n in range(99))  # so ids come after the best epoch
    trainer, callbacks = psclient.keras.Trainer(model, client), [scripted, stopping]
    trainer.fit(batches, steps_per_epoch=1, epochs=9, verbose=0, callbacks=callbacks)
    assert 2 <= max(scripted.outputs) <= 3
    np.testing.assert_equal(model(np.arange(400)).numpy(), scripted.outputs[1])
    return model, stopping


def test_the_best_weights_come_back_and_never_reach_the_client(client, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    found = []
    assert loopback_bytes(lambda: found.extend(fit(client, Scripted(), rows=400_000))) < 10**7
    model, stopping = found
    assert model.optimizer.iterations.numpy() == 4 and len(list(tmp_path.glob("psclient-*"))) == 1
    expected = model(IDS).numpy()
    model.set_weights([np.zeros(each.shape) for each in model.weights])
    model.set_weights(stopping.best_weights)
    np.testing.assert_equal(model(IDS).numpy(), expected)
    stopping.best_weights = None
    gc.collect()
    assert not list(tmp_path.glob("psclient-*"))


@pytest.mark.slow
def test_they_outlast_the_loss_of_a_ps(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(best_weights, "MOST_COPIED_BYTES", 0)
    (tmp_path / "best-weights-of-a-killed-job").mkdir()
    with psclient.LocalCluster(workers=1, ps=1) as cluster, connect(cluster) as client:
        victims = [cluster.pid("ps", 0)]

        def strike(epoch):
            if epoch == 2 and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        def keep_checkpoints(model):
            client.checkpoint(tmp_path, every=1, model=model)

        _, stopping = fit(client, Scripted(strike), keep_checkpoints)
        assert client.status().ps and len(list(tmp_path.glob("best-weights-*"))) == 1
        assert isinstance(stopping.best_weights, best_weights.BestWeights)
