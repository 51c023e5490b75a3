"""A SavedModel holds each table once, is written in ranges, and loads without psclient."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.checkpoints import bundle_writer, tables, transfers
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.serving import export
from psclient.tests.models import partitioner
from psclient.tests.support import LIMIT, Latch, in_background, run_python, until
from psclient.variables import entries

IDS = np.array([0, 333, 334, 999])
SPEC = tf.TensorSpec([None], tf.int64)
TABLE_BYTES, RANGE_BYTES = 1000 * 8 * 4, 4000


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(entries, "RANGE_BYTES", RANGE_BYTES)
    monkeypatch.setattr(tables, "PIECE_BYTES", RANGE_BYTES)
    monkeypatch.setattr(transfers, "_BATCH_BYTES", RANGE_BYTES)


def model_on(client, keras=keras):
    with client.strategy.scope():
        layers = keras.layers.Embedding(1000, 8), keras.layers.Dense(1)
        return keras.Sequential([keras.Input((), dtype="int64"), *layers])


def assert_written_once_in_ranges(folder):
    saved = SavedCheckpoint(f"{folder}/variables/variables")
    slices = [piece for item in saved.items if item.key for piece in saved.slices_of(item.key)]
    assert TABLE_BYTES <= sum(piece.bytes for piece in slices) < 1.1 * TABLE_BYTES
    assert max(piece.bytes for piece in slices) == RANGE_BYTES
    assert all(name.startswith("variables.") for name in os.listdir(f"{folder}/variables"))


def assert_serves(folder, expected):
    assert_written_once_in_ranges(folder)
    loaded = tf.saved_model.load(folder)
    (found,) = loaded.signatures["serving_default"](tf.constant(IDS)).values()
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with tf.Graph().as_default(), tf.compat.v1.Session("") as session:  # as TensorFlow Serving does
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        signature = graph.signature_def["serving_default"]
        (ids,), (scores,) = signature.inputs.values(), signature.outputs.values()
        found = session.run(scores.name, {ids.name: IDS})
    np.testing.assert_allclose(found, expected, atol=1e-6)


def by_export(model, folder):
    model.export(folder, verbose=False)


def by_archive_of_a_traced_function(model, folder):
    archive, serve = keras.export.ExportArchive(), tf.function(lambda ids: model(ids))
    serve.get_concrete_function(SPEC)
    archive.track(model)
    archive.add_endpoint("serve", serve)
    archive.write_out(folder, verbose=False)


def by_archive_that_tracks_nothing(model, folder):
    archive = keras.export.ExportArchive()
    archive.add_endpoint("serve", lambda ids: model(ids), [SPEC])
    archive.write_out(folder, verbose=False)


def by_tensorflow(model, folder):
    tf.saved_model.save(model, folder, tf.function(lambda ids: model(ids), input_signature=[SPEC]))


def by_tensorflow_with_a_trace(model, folder):
    serve = tf.function(lambda ids: model(ids))
    tf.saved_model.save(model, folder, {"serving_default": serve.get_concrete_function(SPEC)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        by_export,
        by_archive_of_a_traced_function,
        by_archive_that_tracks_nothing,
        by_tensorflow,
        by_tensorflow_with_a_trace,
    ],
)
@pytest.mark.parametrize("parts", [1, 3])
def test_every_way_of_exporting_writes_a_table_once(solo, tmp_path, write, parts):
    model = model_on(solo(variable_partitioner=partitioner(parts)))
    write(model, str(tmp_path))
    assert_serves(tmp_path, model(IDS))


def test_tf_keras_exports_a_table_once(solo, tmp_path):
    import tf_keras

    model = model_on(solo(variable_partitioner=partitioner(3)), tf_keras)
    model.save(tmp_path)
    assert_serves(tmp_path, model(IDS))


def test_a_whole_table_is_exported_over_an_earlier_export_after_closing(
    solo, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with solo(variable_partitioner=partitioner(3)) as client:
        by_export(model_on(client), "model")
    with solo() as client:
        model = model_on(client)
    by_export(model, "model")
    assert_serves("model", model(IDS))
    assert len({name.partition("-of-")[2] for name in os.listdir("model/variables")} - {""}) == 1


def test_an_export_passes_through_the_client_if_a_ps_cannot_see_the_folder(
    solo, tmp_path, monkeypatch
):
    model, writers = model_on(solo(variable_partitioner=partitioner(3))), set()
    can_see, make = export._can_see, bundle_writer.DataFile
    monkeypatch.setattr(bundle_writer, "DataFile", lambda *a: writers.add(a[-1]) or make(*a))
    by_export(model, tmp_path / "seen")
    assert len(writers) == 3  # the client and each ps
    writers.clear()
    monkeypatch.setattr(export, "_can_see", lambda device, file: can_see(device, f"/none{file}"))
    by_export(model, tmp_path / "unseen")
    assert writers == {None}
    assert_serves(tmp_path / "unseen", model(IDS))


def test_a_model_is_exported_while_a_worker_is_lost(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=2), variable_partitioner=partitioner(2))
    model = model_on(client)
    expected = model(IDS).numpy()
    servers.kill("worker", 1)
    by_export(model, tmp_path / "model")
    assert_serves(tmp_path / "model", expected)
    servers.kill("ps", 0)
    with pytest.raises(psclient.ParameterServerFailureError):
        by_export(model, tmp_path / "model")
    assert_written_once_in_ranges(tmp_path / "model")


PLAIN = """
import sys, numpy as np, tensorflow as tf
model, table = tf.saved_model.load(sys.argv[1]), np.load(sys.argv[2])
ids = tf.ragged.constant([[0, 999], [], [334]], tf.int64)
sums = [table[0] + table[999], 0 * table[0], table[334]]
np.testing.assert_allclose(model.dense([5, 700]), table[[5, 700]])
np.testing.assert_allclose(model.words(["b"]), table[[1]])
np.testing.assert_allclose(model.ragged(ids), sums, atol=1e-6)
np.testing.assert_allclose(model.sparse(ids.to_sparse()), sums, atol=1e-6)
assert "psclient" not in sys.modules
"""


def test_plain_tensorflow_serves_dense_ragged_and_sparse_ids(solo, tmp_path):
    client = solo(variable_partitioner=partitioner(3))
    with client.strategy.scope():
        layer, words = keras.layers.Embedding(1000, 8), keras.layers.StringLookup(vocabulary=["b"])
        layer.build(), words.build((None,))
    archive = keras.export.ExportArchive()
    archive.track(layer), archive.track(words)
    archive.add_endpoint("dense", lambda ids: layer(ids), [SPEC])
    archive.add_endpoint("words", lambda x: layer(words(x)), [tf.TensorSpec([None], tf.string)])
    ragged, sparse = (
        kind([None, None], tf.int64) for kind in (tf.RaggedTensorSpec, tf.SparseTensorSpec)
    )
    table = layer.embeddings.value

    @tf.function(input_signature=[ragged])
    def sum_ragged(ids):
        return tf.reduce_sum(ids.with_values(layer(ids.values)), 1)

    @tf.function(input_signature=[sparse])
    def sum_sparse(ids):
        return tf.nn.safe_embedding_lookup_sparse(table, ids, None, "sum")

    archive.add_endpoint("ragged", sum_ragged)
    archive.add_endpoint("sparse", sum_sparse)
    archive.write_out(str(tmp_path / "model"), verbose=False)
    assert_written_once_in_ranges(tmp_path / "model")
    np.save(tmp_path / "table.npy", table.numpy())
    run_python(PLAIN, tmp_path / "model", tmp_path / "table.npy")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_split_table_of_any_type_is_exported(connect, cluster, tmp_path, dtype):
    client = connect(cluster, variable_partitioner=partitioner(3))
    with client.strategy.scope():
        table = keras.layers.Embedding(1000, 8, dtype=dtype)
        model = keras.Sequential([keras.Input((), dtype="int64"), table])
    model.export(tmp_path, verbose=False)
    expected = model(IDS).numpy()
    np.testing.assert_array_equal(tf.saved_model.load(tmp_path).serve(IDS), expected)
    (found,) = (
        tf.saved_model.load(tmp_path).signatures["serving_default"](tf.constant(IDS)).values()
    )
    np.testing.assert_array_equal(found, expected)


def test_an_endpoint_with_an_unnamed_spec_reads_a_split_table(connect, cluster, tmp_path):
    model = model_on(connect(cluster, variable_partitioner=partitioner(2)))
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", tf.function(lambda ids: model(ids), input_signature=[SPEC]))
    archive.write_out(tmp_path, verbose=False)
    assert_serves(tmp_path, model(IDS))


@pytest.mark.parametrize("writer", ["psclient", "tensorflow", "keras"])
def test_an_export_waits_for_the_running_steps_and_holds_back_others(client, tmp_path, writer):
    latch, module = Latch(client), tf.Module()
    with client.strategy.scope():
        module.count = tf.Variable(0)
        table = keras.Sequential(
            [keras.Input((), dtype="int64"), psclient.keras.DynamicEmbedding(1, 9)]
        )
    policy = tf.train.experimental.ShardByTaskPolicy() if writer == "tensorflow" else None
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    step = tf.function(lambda: module.count.assign_add(1)).get_concrete_function()
    latch.occupy()
    if writer == "keras":
        saving = in_background(table.save, tmp_path / "model.keras")
    else:
        saving = in_background(tf.saved_model.save, module, tmp_path, None, options)
    until(lambda: client._queue.barrier.limits or saving.done())
    late = client.schedule(step)
    assert not saving.done() and module.count.numpy() == 0
    latch.open()
    saving.result(LIMIT)
    assert late.fetch() == 1
    assert writer == "keras" or tf.saved_model.load(tmp_path).count.numpy() == 0
