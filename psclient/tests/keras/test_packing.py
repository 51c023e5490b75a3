"""How often a Keras step passes between its worker and the ps tasks."""

import keras
import pytest

from psclient.cluster.spec import Task
from psclient.graphs import wrappers
from psclient.tests.keras.model_pairs import X, Y, dense, on_cluster


@pytest.mark.parametrize("depth", [2, 8])
@pytest.mark.shared_client
def test_a_dense_step_reads_once_and_updates_once_on_each_ps(client, monkeypatch, depth):
    def make():
        hidden = [keras.layers.Dense(8, "relu") for _ in range(depth)]
        return dense("adam", *hidden, metrics=["accuracy"])

    _, trainer = on_cluster(client, make)
    plans, plan = [], wrappers.Routes
    monkeypatch.setattr(wrappers, "Routes", lambda *args: plans.append(plan(*args)) or plans[-1])
    trainer.fit(X, Y, verbose=0)

    hops = [(p.origin, p.destination) for _, parcels in plans[-1].stages for p in parcels]
    for ps in Task("ps", 0), Task("ps", 1):
        assert hops.count((None, ps)) == 1
        assert 1 <= hops.count((ps, None)) <= 2  # the weights, and then the metrics' new state
