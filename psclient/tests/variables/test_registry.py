"""What the registry knows of the variables and tables on the ps tasks."""

import gc

import keras
import tensorflow as tf

from psclient.cluster.spec import Task
from psclient.tests.models import partitioner
from psclient.variables.registry import variable_registry


def test_an_entry_knows_its_name_parts_tasks_slots_and_bytes(connect, cluster):
    client = connect(cluster, variable_partitioner=partitioner(2))
    with client.strategy.scope():
        table, twin = (keras.Variable("zeros", (5, 2), name=name) for name in ("ads", "twin"))
        optimizer = keras.optimizers.Adam()
        optimizer.build([table, twin])
    entry = variable_registry().entry_of(table.value)
    assert (entry.name, entry.bytes, entry.first_rows) == ("ads", 40, [0, 3])
    assert sorted(part.task for part in entry.parts) == [Task("ps", 0), Task("ps", 1)]
    own = optimizer._momentums[0], optimizer._velocities[0]  # and not the twin's, of equal shape
    assert set(entry.slots) == {variable_registry().entry_of(slot.value) for slot in own}
    for slot in entry.slots:
        assert [part.task for part in slot.parts] == [part.task for part in entry.parts]

    entry.parts[1].write(tf.ones([2, 2]))
    assert entry.parts[1].read().numpy().sum() == table.numpy().sum() == 4


def test_a_variable_is_forgotten_with_its_last_reference_and_not_with_its_client(connect, cluster):
    def names():
        gc.collect()
        return [part.name for part in variable_registry().parts_on()]

    with connect(cluster) as first, first.strategy.scope():
        variable = tf.Variable(1, name="outlives")
    connect(cluster)
    assert "outlives:0" in names()
    del variable
    assert "outlives:0" not in names()


def test_a_variable_is_forgotten_when_its_server_is_no_longer_in_the_cluster(connect, cluster):
    spec = cluster.spec
    with connect(cluster) as first, first.strategy.scope():
        variables = [tf.Variable(0), tf.Variable(1)]
    parts = [variable_registry().entry_of(variable).parts[0] for variable in variables]
    connect({**spec, "ps": [spec["ps"][0]]})
    assert [part in variable_registry().parts_on() for part in parts] == [True, False]


def test_what_the_strategy_did_not_make_is_discovered(client):
    with tf.device("/job:ps/task:1"):
        made = tf.Variable(1), tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    variable_registry().discover()
    assert {*map(id, made)} <= {
        id(part.owner) for part in variable_registry().parts_on([Task("ps", 1)])
    }
