"""Each row crosses the network once each way, and parcels carry their tensors unchanged."""

import numpy as np
import pytest
import tensorflow as tf

from psclient.graphs.packing import pack, unpack
from psclient.tests.support import loopback_bytes

WIDTH = 64
IDS = np.random.default_rng(0).integers(5, size=(100, 20))
ALL_ROWS_BYTES = IDS.size * WIDTH * 4


def add_rows(table, ids, rows):
    table.scatter_add(tf.IndexedSlices(rows, ids))


def subtract_a_scalar(table, ids, rows):
    tf.raw_ops.ResourceScatterSub(resource=table.handle, indices=ids, updates=1.0)


def add_in_a_branch(table, ids, rows):
    tf.cond(ids[0, 0] >= 0, lambda: add_rows(table, ids, rows), lambda: None)


@pytest.mark.parametrize("update", [add_rows, subtract_a_scalar, add_in_a_branch])
def test_a_repeated_id_moves_its_row_once(solo, update):
    client, start = solo(), np.arange(9 * WIDTH, dtype="float32").reshape(9, WIDTH)
    with client.strategy.scope():
        remote = tf.Variable(start)
    local = tf.Variable(start)

    def step(table, ids):
        rows = tf.gather(table, ids)
        update(table, ids, rows % 3)
        return rows[:, :, 0]

    scheduled = tf.function(lambda ids: step(remote, ids))
    for ids in IDS, IDS[:1, :1]:
        np.testing.assert_array_equal(client.schedule(scheduled, (ids,)).fetch(), step(local, ids))
        np.testing.assert_array_equal(remote.numpy(), local.numpy())
    assert loopback_bytes(lambda: client.schedule(scheduled, (IDS,)).fetch()) < ALL_ROWS_BYTES / 4


def test_an_optimizer_of_tf_keras_sums_on_the_worker(solo):
    import tf_keras

    client = solo()
    with client.strategy.scope():
        table, optimizer = tf.Variable(tf.ones([9, WIDTH])), tf_keras.optimizers.legacy.Adagrad(1.0)

    def train():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, IDS) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    step = tf.function(lambda: client.strategy.run(train))
    client.schedule(step).fetch()
    np.testing.assert_allclose(table.numpy()[:, 0], [0] * 5 + [1] * 4, atol=1e-5)
    assert loopback_bytes(lambda: client.schedule(step).fetch()) < ALL_ROWS_BYTES / 4


NUMBERS = [
    np.float32([[1.5, np.nan], [-0.0, 3]]),
    np.int64(-(1 << 40)),
    np.zeros((0, 3), "float64"),
    np.int32([[[7]], [[8]]]),
    np.int64([[1, 2, 3]]),
]


@pytest.mark.parametrize("values", [[], NUMBERS[:1], NUMBERS, [*NUMBERS, np.bool_([True, False])]])
def test_a_parcel_keeps_values_and_true_shapes(values):
    contents = [*map(tf.constant, values)]
    unpacked = unpack(pack(contents), [tf.TensorSpec(None, each.dtype) for each in contents])
    assert [(t.shape, t.dtype, t.numpy().tobytes()) for t in unpacked] == [
        (v.shape, v.dtype, v.tobytes()) for v in values
    ]
