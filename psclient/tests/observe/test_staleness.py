"""Staleness in the status, the metrics and the diagnosis."""

import keras
import numpy as np
import tensorflow as tf

from psclient.observe import staleness
from psclient.observe.metrics import StatusCollector
from psclient.tests.support import until


def test_the_stale_gradients_of_a_loop_are_shown(client, monkeypatch):
    with client.strategy.scope():
        weight, optimizer = keras.Variable(np.zeros(2, "float32")), keras.optimizers.SGD(0.1)
        optimizer.build([weight])

    @tf.function
    def step():
        optimizer.apply([weight - 1.0], [weight])

    for _ in range(20):
        client.schedule(step)
    client.join()
    until(lambda: client.status().staleness is not None)
    assert "staleness" in repr(client.status())
    metrics = StatusCollector(client._internals.monitor).collect()
    assert "psclient_gradient_staleness" in [metric.name for metric in metrics]
    monkeypatch.setattr(staleness, "_HIGH", 0)
    until(lambda: client.diagnose().bottleneck == "stale gradients")
