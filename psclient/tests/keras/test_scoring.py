"""`predict_to_parquet`, and how `predict` joins its outputs."""

import os
import shutil
import warnings

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.data.readers.python_source import PickledShard, python_read_fn
from psclient.data.writers import held_rows, part_work
from psclient.keras import scoring_data
from psclient.keras.predictions import Predictions
from psclient.tests.keras.model_pairs import on_cluster
from psclient.tests.sleeping import sleep
from psclient.tests.support import LIMIT, in_background, until, until_live
from psclient.tfcompat.keras import fitting
from psclient.timings import TIMINGS

pytestmark = pytest.mark.shared_client

IDS = np.arange(120)
ITEMS = IDS % 7


def clicks(kind=keras.Model):
    inputs = {"item": keras.Input((), dtype="int64", name="item")}
    rows = keras.layers.Embedding(7, 2)(inputs["item"])
    return kind(inputs, keras.layers.Dense(1, name="score")(rows))


def scores_of(model):
    table, kernel, bias = model.get_weights()
    return (table @ kernel + bias)[ITEMS, 0]


class Calling(keras.Model):
    """A model that is any function of its inputs."""

    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def call(self, inputs):
        return self.fn(inputs)


def calling(client, fn):
    return on_cluster(client, lambda: Calling(fn))[1]


def read(folder):
    """Returns the files of a whole folder as one table, which they can be only with one schema."""
    mark, *names = sorted(os.listdir(folder))
    assert mark == "_SUCCESS"
    return pa.concat_tables(pq.read_table(folder / name) for name in names)


def assert_scored(folder, expected):
    table = read(folder)
    assert table["id"].to_pylist() == IDS.tolist()
    np.testing.assert_allclose(table["score"], expected, atol=1e-6)


def keepers_on(client, *workers):
    """Returns under how many keepers each of these workers may hold rows."""

    def count(_):
        yield [np.array(len(held_rows._keepers))]

    counts, shard = python_read_fn(count, [tf.int64]), PickledShard(0)
    ask = tf.function(lambda: next(iter(counts(shard)))[0], autograph=False)
    return [client.schedule(ask, worker=index).fetch(LIMIT) for index in workers]


def test_files_are_scored_in_order_beside_a_label_and_an_id_that_the_model_does_not_take(
    client, tmp_path
):
    model, trainer = on_cluster(client, clicks)
    columns = {"id": IDS, "item": ITEMS, "request": [f"é{n}" for n in IDS], "clicked": IDS % 2}
    pq.write_table(pa.table(columns), tmp_path / "day.parquet", row_group_size=40)
    data = ShardedDataset.from_parquet(tmp_path / "day.parquet", 8, label="clicked", shuffle=True)
    data, keep = data.map(lambda x, y: (x, y)), ["request", "clicked", "id", "item"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert trainer.predict_to_parquet(data, tmp_path / "out", keep) == 120
    assert_scored(tmp_path / "out", scores_of(model))
    table = read(tmp_path / "out")
    assert table.column_names == [*keep, "score"] and table["score"].type == pa.float32()
    assert table.select(keep) == pa.table(columns).select(keep)
    assert len(os.listdir(tmp_path / "out")) == 1 + 3
    with pytest.raises(FileExistsError, match="already has"):
        trainer.predict_to_parquet(data, tmp_path / "out", keep)
    assert keepers_on(client, 0, 1) == [0, 0]


def test_what_the_client_reads_is_scored_a_few_shards_at_a_time(client, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring_data, "SHARD_BYTES", 1500)
    model, trainer = on_cluster(client, clicks)
    lists = tf.RaggedTensor.from_row_lengths(np.arange(ITEMS.sum()), ITEMS)
    features = {"item": ITEMS, "list": lists}
    data = tf.data.Dataset.from_tensor_slices((features, {"id": IDS})).batch(7)
    trainer.predict_to_parquet(data, tmp_path, ["id", "list"])
    assert_scored(tmp_path, scores_of(model))
    assert read(tmp_path)["list"].to_pylist() == lists.to_list()
    assert len(os.listdir(tmp_path)) > 1 + 2


def test_each_kind_of_output_has_its_type_in_every_file(client, tmp_path):
    def outputs(x):
        n = x["n"]
        floats = tf.cast(n, tf.float32)[:, None]
        return {
            "half": tf.cast(floats, tf.float16),
            "brain": tf.cast(floats * [1, 2], tf.bfloat16),
            "squeezed": tf.squeeze(floats),
            "padded": tf.ragged.range(n).to_tensor(),
            "sparse": tf.sparse.from_dense(n[:, None] > 1),
            "inner": {"words": tf.strings.split(x["text"]), "grid": tf.one_hot(n, 2)[:, None]},
            "raw": tf.strings.split(x["late"]),
            "none": None,
        }

    data = {
        "n": np.arange(3),
        "text": np.array(["é b", "", "c"]),
        "late": np.array([b"a\0", b"b", b"\xff"], object),
        "exact": pd.Series(np.arange(3) + 1e-12),
    }
    calling(client, outputs).predict_to_parquet(data, tmp_path, ["late", "exact"], batch_size=2)
    expected = {
        "late": ([b"a\0", b"b", b"\xff"], pa.binary()),
        "raw": ([[b"a\0"], [b"b"], [b"\xff"]], pa.list_(pa.binary())),
        "exact": (data["exact"], pa.float64()),
        "half": ([0, 1, 2], pa.float32()),
        "brain": ([[0, 0], [1, 2], [2, 4]], pa.list_(pa.float32(), 2)),
        "squeezed": ([0, 1, 2], pa.float32()),
        "padded": ([[0], [0], [0, 1]], pa.list_(pa.int64())),
        "sparse": ([False, False, True], pa.bool_()),
        "inner_words": ([["é", "b"], [], ["c"]], pa.list_(pa.string())),
        "inner_grid": ([[[1, 0]], [[0, 1]], [[0, 0]]], pa.list_(pa.list_(pa.float32(), 2), 1)),
    }
    table = read(tmp_path)
    assert {*table.column_names} == {*expected}
    for name, (values, kind) in expected.items():
        assert (table[name].to_pylist(), table[name].type) == ([*values], kind), name


class Tables(keras.Model):
    """A model that looks up every column that it is given."""

    def __init__(self):
        super().__init__()
        self.tables = {name: keras.layers.Embedding(7, 1) for name in ("item", "user")}

    def call(self, inputs):
        return sum(self.tables[name](ids) for name, ids in inputs.items())


def test_a_model_gets_only_the_kept_columns_that_it_takes(client, tmp_path):
    data = {"id": IDS, "item": ITEMS, "user": IDS % 5}
    unbuilt, trainer = on_cluster(client, Tables)
    adding, built = on_cluster(client, lambda: Calling(lambda x: [sum(x.values())] * 2))
    adding({"item": ITEMS, "user": ITEMS})
    layers = [keras.Input(()), keras.layers.Rescaling(2.0, name="twice")]
    _, sequential = on_cluster(client, lambda: keras.Sequential(layers))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        trainer.predict_to_parquet(data, tmp_path / "unbuilt", ["user", "id"])
        built.predict_to_parquet(data, tmp_path / "built", ["user", "id"])
        sequential.predict_to_parquet({"id": IDS, "item": ITEMS}, tmp_path / "sequential", "id")
    items, users = (unbuilt.tables[name].get_weights()[0][data[name], 0] for name in unbuilt.tables)
    np.testing.assert_allclose(read(tmp_path / "unbuilt")["output"], items + users, atol=1e-6)
    assert read(tmp_path / "built")["output_1"].to_pylist() == [*ITEMS + IDS % 5]
    assert read(tmp_path / "sequential").to_pydict() == {"id": [*IDS], "twice": [*2 * ITEMS]}


def test_mistakes_are_named_before_there_is_a_folder(client, tmp_path):
    data = {"id": IDS}
    for fn, given, keep, message in (
        (lambda x: x["id"], data, "ids", r"keep names 'ids', but .* \['id'\]"),
        (lambda x: x, IDS, "id", "the batches have no names"),
        (lambda x: x["id"], data, [1], "keep must be"),
        (lambda x: x, data, "id", "'id' has the same name as a column in keep"),
        (lambda x: tf.reduce_sum(x), IDS, (), "'output' is one value for a whole batch"),
        (lambda x: x, tf.data.Dataset.range(0).batch(1), (), "no batches"),
    ):
        with pytest.raises(ValueError, match=message):
            calling(client, fn).predict_to_parquet(given, tmp_path / "out", keep)
    assert not os.listdir(tmp_path)


def test_a_failed_run_leaves_nothing_in_the_folder_or_on_a_worker(client, tmp_path, monkeypatch):
    trainer = calling(client, lambda x: x[x != 100])
    with pytest.raises(tf.errors.InvalidArgumentError, match="'output' has 3 rows in a batch of 4"):
        trainer.predict_to_parquet(IDS, tmp_path, batch_size=4)
    assert not os.listdir(tmp_path)
    monkeypatch.chdir(tmp_path)
    for folder in "ram://scores", "/proc/self/cwd":  # each is another place in each process
        with pytest.raises(OSError, match=f"/job:worker.* cannot write to {folder}"):
            trainer.predict_to_parquet(IDS, folder, batch_size=4)
    assert keepers_on(client, 0, 1) == [0, 0]


def test_plain_workers_are_refused(servers, connect, tmp_path):
    trainer = calling(connect(servers.cluster(workers=1)), lambda x: x)
    with pytest.raises(ValueError, match="is a plain tf.distribute.Server"):
        trainer.predict_to_parquet(IDS, tmp_path)


class Gated:
    """A model and three shards of ten batches, of which the sixth waits until `open` is called.

    A file ends after three batches. So a shard that waits has rows in a file, and on its worker.
    """

    def __init__(self, client, tmp_path, monkeypatch):
        monkeypatch.setattr(part_work, "FILE_BYTES", 5000)
        monkeypatch.setattr(client._queue.barrier, "steps_allowed", lambda: 1)
        self._folder, self._gate = tmp_path, tmp_path / "gate"
        self._data = ShardedDataset.from_arrays({"id": IDS, "item": ITEMS}, 4, shard_size=40)
        gate = str(self._gate)

        class Waiting(keras.Model):
            def predict_step(self, batch):
                def wait():
                    mark = tf.io.write_file(f"{gate}/" + tf.strings.as_string(batch["id"][0]), "")
                    with tf.control_dependencies([mark]):
                        return tf.while_loop(is_shut, lambda _: [sleep(0.01)], [np.int64(0)])[0]

                def is_shut(zero):  # TensorFlow would look only once for a constant name
                    name = f"{gate}/open" + tf.strings.as_string(zero)
                    return tf.size(tf.io.matching_files(name)) == 0

                waited = tf.cond(batch["id"][0] % 40 == 20, wait, lambda: np.int64(0))
                return self({"item": batch["item"] + waited})

        self.model, self._trainer = on_cluster(client, lambda: clicks(Waiting))

    def start(self, name, workers):
        """Returns the future of a run, once so many workers wait."""
        shutil.rmtree(self._gate, ignore_errors=True)
        self._gate.mkdir()
        run = in_background(self._trainer.predict_to_parquet, self._data, self._folder / name, "id")
        until(lambda: len(os.listdir(self._gate)) == workers or run.done() and run.result())
        return run

    def open(self):
        (self._gate / "open0").touch()


def test_a_cancelled_run_leaves_nothing_in_the_folder_or_on_a_worker(client, tmp_path, monkeypatch):
    run = Gated(client, tmp_path, monkeypatch).start("out", workers=2)
    client.cancel_all()
    assert isinstance(run.exception(LIMIT), psclient.FunctionRetryableError | tf.errors.OpError)
    assert not os.listdir(tmp_path / "out")
    assert keepers_on(client, 0, 1) == [0, 0]


def test_each_row_is_written_once_with_workers_killed_frozen_and_thawed(
    servers, connect, tmp_path, monkeypatch
):
    monkeypatch.setattr(TIMINGS, "worker_silence", 2)
    client = connect(servers.cluster(workers=3, token=""))
    gated = Gated(client, tmp_path, monkeypatch)
    run = gated.start("out", workers=3)
    servers.kill("worker", 0)
    servers.freeze("worker", 1)
    until_live(client, 2)
    gated.open()
    servers.thaw("worker", 1)
    assert run.result(LIMIT) == 120
    until_live(client, 1, 2)
    until(lambda: keepers_on(client, 1, 2) == [0, 0])
    assert_scored(tmp_path / "out", scores_of(gated.model))


@pytest.mark.slow
def test_a_worker_that_is_removed_adds_and_loses_no_row(servers, connect, tmp_path, monkeypatch):
    client = connect(servers.cluster(workers=3, token=""))
    gated = Gated(client, tmp_path, monkeypatch)
    run = gated.start("out", workers=3)
    client.remove_worker(0, drain=False)
    draining = in_background(client.remove_worker, 1)
    until_live(client, 2)
    gated.open()
    draining.result(LIMIT)
    assert run.result(LIMIT) == 120
    assert_scored(tmp_path / "out", scores_of(gated.model))


@pytest.mark.slow
def test_a_recovery_to_other_weights_fails_the_run(servers, connect, tmp_path, monkeypatch):
    client = connect(servers.cluster(workers=1, token=""))
    gated = Gated(client, tmp_path, monkeypatch)
    client.checkpoint(tmp_path / "checkpoints", model=gated.model).save()
    earlier = {*(tmp_path / "checkpoints").rglob("*.data-*")}
    gated.model.set_weights([weight + 1 for weight in gated.model.get_weights()])
    run = gated.start("out", workers=1)
    for file in {*(tmp_path / "checkpoints").rglob("*.data-*")} - earlier:
        file.write_bytes(b"")
    servers.restart("ps", 0, token="")
    gated.open()
    with pytest.raises(RuntimeError, match="gone back to an earlier checkpoint"):
        run.result(LIMIT)
    assert not os.listdir(tmp_path / "out")


def test_a_ps_that_restarts_changes_no_score_and_with_no_checkpoint_fails_the_run(
    servers, connect, tmp_path, monkeypatch
):
    client = connect(servers.cluster(workers=1, token=""))
    gated = Gated(client, tmp_path, monkeypatch)
    checkpointer = client.checkpoint(tmp_path / "checkpoints", model=gated.model)
    checkpointer.save()
    gated.model.set_weights([weight + 1 for weight in gated.model.get_weights()])
    expected, run = scores_of(gated.model), gated.start("out", workers=1)
    servers.restart("ps", 0, token="")
    gated.open()
    assert run.result(LIMIT) == 120
    assert_scored(tmp_path / "out", expected)

    checkpointer.close()
    run = gated.start("failed", workers=1)
    servers.kill("ps", 0)
    assert isinstance(run.exception(LIMIT), psclient.ParameterServerFailureError)
    assert not os.listdir(tmp_path / "failed")


def test_predictions_are_joined_as_keras_joins_them():
    for batches in (
        [{"a": tf.fill([n, 2], n), "b": [tf.fill([n], f"{n}"), None]} for n in range(1, 30)],
        [tf.ones([2, 1]), tf.ones([1, 1]), tf.zeros([1, 3]), tf.ones([2, 1])],
        [tf.ragged.constant([[1], []]), tf.ragged.constant([[2, 3]])],
        [tf.constant(1.0), tf.constant(2.0)],
    ):
        predictions = Predictions()
        for batch in batches:
            predictions.add(batch)
        expected = keras.tree.map_structure(
            lambda *parts: fitting.join_predictions(parts), *batches, none_is_leaf=False
        )
        assert repr(predictions.joined()) == repr(expected)
