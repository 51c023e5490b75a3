"""One GPU for each worker, and the variables on a CPU ps."""

import keras
import pytest
import tensorflow as tf

import psclient
from psclient.tests.keras.model_pairs import X, Y, dense, model_pair, on_cluster

pytestmark = pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")


@pytest.fixture
def client(connect, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with psclient.LocalCluster(workers=2, ps=1) as cluster:
        yield connect(cluster)


def test_each_worker_has_a_gpu_and_the_ps_has_the_variables(client):
    model, _ = on_cluster(client, lambda: dense(jit_compile=False))
    gpus = [tf.DeviceSpec.from_string(d.name) for d in tf.config.list_logical_devices("GPU")]
    assert sorted((d.job, d.task) for d in gpus if d.job != "chief") == [
        ("worker", 0),
        ("worker", 1),
    ]
    assert {weight.value.device for weight in model.weights} == {
        "/job:ps/replica:0/task:0/device:CPU:0"
    }


def test_fit_loses_no_step_and_evaluates_as_local_keras_does(client):
    def make():
        hidden = keras.layers.Dense(16, "relu")
        return dense(keras.optimizers.Adam(0.02), hidden, metrics=["accuracy"], jit_compile=False)

    local, model, trainer = model_pair(client, make)
    trainer.fit(X, Y, batch_size=10, epochs=10, verbose=0)
    assert model.optimizer.iterations.numpy() == 100
    local.set_weights(model.get_weights())
    results = trainer.evaluate(X, Y, verbose=0)
    assert results == pytest.approx(local.evaluate(X, Y, verbose=0), rel=1e-2)
    assert results[1] > 0.9
