"""A `ParameterServerStrategy` still uses its coordinator as `coordinator` expects."""

import types

import tensorflow as tf
from tensorflow.python.distribute import parameter_server_strategy_v2

from psclient.tests.support import LIMIT, worker_index
from psclient.tfcompat import coordinator


def table_lookup(client):
    with client.strategy.scope():
        rows = tf.lookup.KeyValueTensorInitializer(["a"], tf.constant([5], tf.int64))
        table = tf.lookup.StaticHashTable(rows, -1)
    return table, tf.function(lambda: table.lookup(tf.constant("a")))


def test_tables_and_per_worker_variables_find_their_replicas_through_the_hooks(client):
    table, look_up = table_lookup(client)
    with client.strategy.scope():
        variable = tf.Variable(3, per_worker_variable=True)
    assert isinstance(table._distributed_table, coordinator.PerWorkerHooks)
    assert client.schedule(look_up).fetch(LIMIT) == 5
    assert client.schedule(tf.function(lambda: variable + 0)).fetch(LIMIT) == 3
    assert [replica.numpy() for replica in variable.read_all()] == [3, 3]


def test_a_table_moves_to_the_next_coordinator(client, connect):
    table, look_up = table_lookup(client)
    client.close()
    successor = connect(client.strategy)
    assert table._coordinator is successor
    assert successor.schedule(look_up).fetch(LIMIT) == 5


def test_the_strategy_keeps_its_resolver(client, cluster):
    spec = coordinator.resolver_of(client.strategy).cluster_spec()
    assert spec.job_tasks("ps") == list(cluster.spec["ps"].values())


def test_run_warns_only_outside_the_tracing_scope(client, monkeypatch):
    warnings = []
    logging = parameter_server_strategy_v2.logging
    monkeypatch.setattr(logging, "warning", lambda text, *args: warnings.append(text))
    with coordinator.tracing_scope(client.strategy):
        client.strategy.run(lambda: None)
    assert not warnings
    client.strategy.run(lambda: None)
    assert "schedule" in warnings[0]


def test_the_dispatch_context_gives_the_worker_index():
    worker = types.SimpleNamespace(worker_index=3)
    read_index = tf.function(worker_index, autograph=False)
    with coordinator.dispatching_to(worker):
        assert coordinator.dispatch_target() is worker
        assert read_index() == 3
    assert coordinator.dispatch_target() is None
