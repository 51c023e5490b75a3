"""How often a Keras step passes between its worker and the ps tasks, and by which way."""

import contextlib
import signal

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from psclient.graphs import store_turns
from psclient.keras import DynamicEmbedding
from psclient.tests.keras.model_pairs import on_cluster
from psclient.tests.support import LIMIT, freeze_process, is_gate_process, queued_together, warm_up

layers = keras.layers
IDS = np.arange(64).reshape(32, 2)


def click_model(*hidden):
    ids = keras.Input((2,), dtype="int64")
    tables = layers.Embedding(100_000, 4), DynamicEmbedding(4, 5000), layers.Embedding(64, 4)
    found = layers.Add()([table(ids) for table in tables])
    for layer in hidden or [layers.Flatten()]:
        found = layer(found)
    model = keras.Model(ids, layers.Dense(1, "sigmoid")(found))
    model.compile(keras.optimizers.AdamW(clipnorm=1), "binary_crossentropy", metrics=["AUC"])
    return model


@pytest.mark.parametrize(
    "hidden",
    [
        lambda: [layers.Flatten(), *(layers.Dense(8, "relu") for _ in range(8))],
        lambda: [layers.GRU(3), layers.BatchNormalization(), layers.Dropout(0.1)],
    ],
    ids=["deep", "GRU"],
)
@pytest.mark.shared_client
def test_a_step_has_one_pull_and_one_push(client, monkeypatch, hidden):
    _, trainer = on_cluster(client, lambda: click_model(*hidden()))
    trips, make = [], store_turns.store_node

    def store_node(token, link, uses, results):
        trips.append({use.access.kind.name for use in uses})
        return make(token, link, uses, results)

    monkeypatch.setattr(store_turns, "store_node", store_node)
    trainer.fit(IDS, IDS[:, 0] % 2, verbose=0)
    pull, push = trips
    assert pull == {"READ", "LOOK_UP"} and push >= {"UPDATE", "UPDATE_ROWS"}


def test_a_step_makes_no_trip_through_the_transport_of_tensorflow_to_a_ps(solo, cluster):
    """All of that passes through a task's gate, so steps must go on while the gates are frozen."""
    client = solo()
    model, _ = on_cluster(client, click_model)
    batch = tf.constant(IDS), tf.constant(IDS[:, :1] % 2)
    step = tf.function(lambda: client.strategy.run(model.train_step, (batch,))["loss"])
    warm_up(client, step)
    with queued_together(client):  # TensorFlow tells every task of the graph of a first fused call
        fused = [client.schedule(step) for _ in range(20)]
    client.fetch(fused)
    first, steps = client.schedule(step).fetch(LIMIT), model.optimizer.iterations.numpy()
    tasks = [psutil.Process(cluster.pid("ps", index)) for index in (0, 1)]
    gates = [child for task in tasks for child in task.children() if is_gate_process(child)]
    assert len(gates) == 2
    with contextlib.ExitStack() as frozen:
        for gate in gates:
            frozen.callback(gate.send_signal, signal.SIGCONT)
            freeze_process(gate.pid)
        losses = [client.schedule(step) for _ in range(20)]
        assert losses[-1].fetch(LIMIT) < first
    assert model.optimizer.iterations.numpy() == steps + 20
