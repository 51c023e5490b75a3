"""What psclient assumes of TensorFlow's variables, partitioned variables and tables."""

import numpy as np
import tensorflow as tf

from psclient.tests.models import partitioner
from psclient.tfcompat import variables
from psclient.tfcompat.partitioning import intercept_creation


def test_the_anonymous_name_gives_a_new_resource_each_time():
    first, second = (
        tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=variables.ANONYMOUS_NAME)
        for _ in range(2)
    )
    tf.raw_ops.AssignVariableOp(resource=first, value=1)
    assert not tf.raw_ops.VarIsInitializedOp(resource=second)


def test_a_wrapped_variable_gives_its_handle_and_its_strategy(client):
    with client.strategy.scope():
        wrapped = tf.Variable(1)
    stored, assigned = variables.unwrap_variable(wrapped), wrapped.assign(2)
    assert stored is not wrapped and variables.handle_of(stored) is wrapped.handle
    assert variables.strategy_of(stored) is client.strategy
    found = {*map(id, variables.find_handle_owners(client.strategy))}
    assert id(stored) in found and id(assigned) not in found


def test_a_table_can_make_and_fill_a_new_resource():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [7]), -1)
    assert variables.handle_of(table) is table.resource_handle
    assert variables.create_table_handle(table).dtype == tf.resource
    variables.initialize_table(table)
    assert table.lookup(tf.constant(1)) == 7


def test_creation_can_be_intercepted_and_names_the_variable_to_live_beside(client):
    neighbours = []

    def create(make, **options):
        neighbours.append(options.get("colocate_with"))
        return make(**options)

    intercept_creation(client.strategy, create)
    with client.strategy.scope():
        first = tf.Variable(1)
        with client.strategy.extended.colocate_vars_with(first):
            second = tf.Variable(2)
    assert neighbours[0] is None and neighbours[1] is first and second.device == first.device


def test_a_partitioned_keras_variable_has_a_gradient_and_is_restored_in_every_part(
    connect, cluster, tmp_path
):
    import keras

    with connect(cluster, variable_partitioner=partitioner(2)).strategy.scope():
        variable = keras.Variable(np.float32([1, 2, 3]))
    assert variable.value.spec.sizes == [2, 1]
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(tf.convert_to_tensor(variable) ** 2)
    np.testing.assert_equal(tape.gradient(total, variable.value).numpy(), [2, 4, 6])
    checkpoint = tf.train.Checkpoint(variable=variable)
    path = checkpoint.write(f"{tmp_path}/saved")
    variable.assign(np.zeros(3))
    checkpoint.read(path)
    np.testing.assert_equal(variable.numpy(), [1, 2, 3])
