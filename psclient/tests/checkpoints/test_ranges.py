"""Large parts are saved and restored as ranges of rows."""

import numpy as np
import pytest
import tensorflow as tf

from psclient.checkpoints import ordinary_state, transfers
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.tests.models import partitioner
from psclient.variables import entries

KEY = "table/.ATTRIBUTES/VARIABLE_VALUE"
VALUES = np.arange(400, dtype="float32").reshape(100, 4)
THROUGH_CLIENT = tf.train.CheckpointOptions(experimental_io_device="/job:chief")


@pytest.fixture(autouse=True)
def ranges_of_ten_rows(monkeypatch):
    monkeypatch.setattr(entries, "RANGE_BYTES", 160)
    monkeypatch.setattr(transfers, "_BATCH_BYTES", 150)
    monkeypatch.setattr(ordinary_state, "_SMALL_BYTES", 100)


@pytest.fixture
def moved(monkeypatch):
    """The shape of each table's tensor that each op has read or written, by the op's name."""
    shapes = {}

    def watch(name, tensors_of):
        op = getattr(tf.raw_ops, name)

        def run(**inputs):
            result = op(**inputs)
            found = [tuple(each.shape) for each in tensors_of(inputs, result)]
            shapes.setdefault(name, []).extend(shape for shape in found if len(shape) == 2)
            return result

        monkeypatch.setattr(tf.raw_ops, name, run)

    watch("ReadVariableOp", lambda inputs, result: [result])
    watch("RestoreV2", lambda inputs, result: result)
    watch("SaveV2", lambda inputs, result: inputs["tensors"])
    watch("AssignVariableOp", lambda inputs, result: [inputs["value"]])
    watch("ResourceStridedSliceAssign", lambda inputs, result: [inputs["value"]])
    return shapes


def table_of(client, values):
    with client.strategy.scope():
        return tf.Variable(values)


@pytest.mark.parametrize("options", [None, THROUGH_CLIENT])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 3), (3, 2)])
def test_no_op_moves_more_than_a_range(solo, tmp_path, moved, options, before, after):
    with solo(variable_partitioner=partitioner(before)) as client:
        table = table_of(client, VALUES)
        moved.clear()
        path = client.checkpoint(tmp_path, options=options, table=table).save()
    saving = [shape for shapes in moved.values() for shape in shapes]
    client = solo(variable_partitioner=partitioner(after))
    table = table_of(client, 0 * VALUES)
    moved.clear()
    assert client.checkpoint(tmp_path, options=options, table=table).restore()
    assert max(saving) == max(shape for shapes in moved.values() for shape in shapes) == (10, 4)
    np.testing.assert_equal(table.numpy(), VALUES)

    np.testing.assert_equal(tf.train.load_checkpoint(path).get_tensor(KEY), VALUES)
    for plain in tf.Variable(0 * VALUES), table_of(client, 0 * VALUES):
        tf.train.Checkpoint(table=plain).restore(path).assert_consumed()
        np.testing.assert_equal(plain.numpy(), VALUES)
    firsts = [stored.rows.start for stored in SavedCheckpoint(path).slices_of(KEY)]
    assert firsts == sorted(firsts)


def test_a_warm_start_fills_a_grown_table_that_is_split_differently(solo, tmp_path):
    with solo(variable_partitioner=partitioner(3)) as client:
        client.checkpoint(tmp_path, table=table_of(client, VALUES)).save()
    client = solo(variable_partitioner=partitioner(4))
    grown = table_of(client, np.full((170, 4), -1, "float32"))
    client.warm_start(tmp_path, table=grown)
    np.testing.assert_equal(grown.numpy(), np.concatenate([VALUES, np.full((70, 4), -1)]))


def test_a_table_that_was_stored_whole_is_read_once_by_each_ps(solo, tmp_path, moved):
    path = tf.train.Checkpoint(table=tf.Variable(VALUES)).write(tmp_path / "old")
    client = solo(variable_partitioner=partitioner(6))
    table = table_of(client, 0 * VALUES)
    client.warm_start(path, table=table)
    assert moved["RestoreV2"] == [(100, 4)] * 2
    assert max(moved["ResourceStridedSliceAssign"]) == (10, 4)
    np.testing.assert_equal(table.numpy(), VALUES)


def test_a_table_that_was_stored_by_columns_is_restored(solo, tmp_path):
    wide = VALUES.reshape(4, 100)
    policy = tf.train.experimental.MaxShardSizePolicy(200)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    path = tf.train.Checkpoint(table=tf.Variable(wide)).write(tmp_path / "old", options)
    assert None in [stored.rows for stored in SavedCheckpoint(path).slices_of(KEY)]
    client = solo(variable_partitioner=partitioner(2))
    table = table_of(client, 0 * wide)
    client.warm_start(path, table=table)
    np.testing.assert_equal(table.numpy(), wide)


@pytest.mark.slow
def test_every_type_and_shape_comes_back_after_a_restart(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=1))
    kinds = "float16 bfloat16 float32 float64 int8 uint8 int16 int32 int64 uint32 bool complex64"
    values = {kind: tf.cast(VALUES % 100, kind) for kind in kinds.split()}
    values |= {"text": tf.as_string(VALUES), "flat": VALUES.ravel(), "one_row": VALUES[None]}
    values |= {"cube": VALUES.reshape(50, 2, 4), "empty": VALUES[:0]}
    tables = {name: table_of(client, value) for name, value in values.items()}
    with client.strategy.scope():
        tables["any_shape"] = tf.Variable(VALUES, shape=[None, 4])
    path = client.checkpoint(tmp_path, **tables).save()
    servers.restart("ps", 0)
    client.recover()
    plain = {name: tf.Variable(tf.zeros_like(value)) for name, value in values.items()}
    tf.train.Checkpoint(**plain).restore(path).expect_partial()
    for name, value in values.items():
        np.testing.assert_array_equal(tables[name].numpy(), np.asarray(value), name)
        np.testing.assert_array_equal(plain[name].numpy(), np.asarray(value), name)
    np.testing.assert_equal(tables["any_shape"].numpy(), VALUES)
