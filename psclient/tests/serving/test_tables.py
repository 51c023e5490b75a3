"""`psclient.keras.table` reads and writes the rows of both kinds of table, wherever they live."""

import contextlib
import datetime
import decimal
import functools
import os
import threading

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import psclient
from psclient.checkpoints.bundle_writer import Holder
from psclient.cluster import row_files
from psclient.keras import DynamicEmbedding, RowwiseAdagrad, table
from psclient.serving import parquet_rows, stored_rows
from psclient.tests.support import LIMIT, in_background, until
from psclient.variables.stored.stores import ClusterStores

pytestmark = [pytest.mark.shared_client, pytest.mark.filterwarnings("ignore:.*is full")]

ROWS = 80_000  # enough for a part on each ps


@pytest.fixture(params=["cluster", "local"])
def scope(request):
    if request.param == "local":
        return contextlib.nullcontext
    return request.getfixturevalue("client").strategy.scope


@pytest.fixture(params=["fixed", "dynamic"])
def make(request, scope):
    def make(width=4, **options):
        with scope():
            if request.param == "dynamic":
                return DynamicEmbedding(
                    width, ROWS, admit_after=2, embeddings_initializer="zeros", **options
                )
            (layer := keras.layers.Embedding(ROWS, width, "zeros", **options)).build()
        return layer

    return make


def train(layer, optimizer, ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.constant(ids, tf.int64), training=True))
    optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)


def vectors_of(ids, width=4):
    return np.asarray(ids, "float32")[:, None] + np.arange(width, dtype="float32")


def write(path, ids, vectors=None, **options):
    vectors = [*vectors_of(ids)] if vectors is None else vectors
    pq.write_table(pa.table({"id": ids, "vector": vectors}), path, **options)
    return path


def test_what_is_set_is_what_the_layer_gives(make):
    rows, ids = table(layer := make()), np.array([[3, ROWS - 1], [40_000, 3]])
    rows.set(ids, vectors_of(range(4)).reshape(2, 2, 4))
    expected = vectors_of([3, 1, 2, 3]).reshape(2, 2, 4)  # the last of a repeated id counts
    for given in ids, ids.tolist(), tf.constant(ids, tf.int32):
        np.testing.assert_array_equal(rows.get(given), expected)
    np.testing.assert_array_equal(layer(ids), expected)
    assert rows.get(tf.ragged.constant([[3], []])).to_list() == [[[3, 4, 5, 6]], []]
    rows.remove([3, 5])
    rows.set([], [])
    assert rows.get([]).shape == (0, 4) and rows.get(40_000).tolist() == [2, 3, 4, 5]
    assert not rows.get([3, 5]).any() and not layer(np.array([3])).numpy().any()
    assert len(rows) == (2 if isinstance(layer, DynamicEmbedding) else ROWS)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adagrad(1.0),
        lambda: RowwiseAdagrad(1.0, 3.0),
        keras.optimizers.Adam,
    ],
)
def test_a_row_that_is_set_has_fresh_optimizer_state(make, scope, optimizer):
    rows = table(layer := make())
    with scope():
        (optimizer := optimizer()).build(layer.trainable_weights)
    for _ in range(3):
        train(layer, optimizer, [1, 1, 2, 2])
    before = rows.get(2)
    rows.set([1, 7], np.ones((2, 4)))  # 7 has never been trained, and 8 is never set
    train(layer, optimizer, [9, 9])
    np.testing.assert_array_equal(rows.get([1, 7]), np.ones((2, 4)))
    rows.set([1], np.ones((1, 4)))
    train(layer, optimizer, [1, 2, 7, 8] * 2)
    np.testing.assert_allclose(rows.get([1, 7]) - 1, rows.get([8, 8]), atol=1e-6)
    assert abs(rows.get(2) - before)[0] != pytest.approx(1 - rows.get(1)[0])


@pytest.mark.parametrize("name", ["SGD", "ScheduleFreeAdamW"])
def test_a_slot_that_follows_the_weights_starts_again_from_the_row(scope, name):
    if not (kind := getattr(keras.optimizers, name, None)):
        pytest.skip(f"This Keras has no {name}.")
    with scope():
        (layer := keras.layers.Embedding(10, 4)).build()
        optimizer = kind(lambda: 1e-9, use_ema=name == "SGD")
        optimizer.build(layer.trainable_weights)
    for step in range(3):
        train(layer, optimizer, [1])
        if step == 1:
            table(layer).set([2], [[1, 2, 3, 4]])
    optimizer.finalize_variable_values(layer.trainable_weights)
    np.testing.assert_allclose(table(layer).get(2), [1, 2, 3, 4], rtol=1e-6)


def test_strings_and_padding(scope, tmp_path):
    with scope():
        layer, other = (DynamicEmbedding(1, 5000, mask_zero=True) for _ in range(2))
    words = ["shoes", "hüte", "", "a\0"]
    table(layer).set(words, [[1], [2], [3], [4]])
    for given in words, tf.constant(words), pd.Series(words), [each.encode() for each in words]:
        assert table(layer).get(given)[:, 0].tolist() == [1, 2, 0, 4]
    assert layer(tf.constant(words))[:, 0].numpy().tolist() == [1, 2, 0, 4]
    table(layer).to_parquet(tmp_path / "out")
    found = pd.read_parquet(tmp_path / "out").set_index("id").vector
    assert len(found) == 3 and found[int(tf.bitcast(tf.fingerprint(["shoes"]), tf.int64)[0])] == 1
    named = write(tmp_path / "in.parquet", pa.array(["", "hats"]).dictionary_encode(), [[5], [6]])
    table(other).load_parquet([tmp_path / "out", named])
    assert other(tf.constant([*words, "hats"]))[:, 0].numpy().tolist() == [1, 2, 0, 4, 6]
    assert len(table(other)) == 4


def test_in_a_full_table_the_oldest_rows_make_way_but_never_for_too_many(scope):
    with scope():
        rows = table(DynamicEmbedding(4, 4000))
    for ids in np.arange(3000), np.arange(2000, 5990), [-1], [-2], np.arange(10_000, 14_000):
        rows.set(ids, vectors_of(ids))
        np.testing.assert_array_equal(rows.get(ids), vectors_of(ids))
        assert len(rows) == (3000 if len(ids) == 3000 else 4000)
    with pytest.raises(ValueError, match="no room for 4,001 ids"):
        rows.set(np.arange(4001), np.ones((4001, 4)))
    np.testing.assert_array_equal(rows.get(ids), vectors_of(ids))


def test_setting_rows_brings_no_expiry_nearer():
    rows = table(DynamicEmbedding(4, 100, expire_after=3))
    rows.set(range(100), np.ones((100, 4)))
    for new in range(100, 110):
        rows.set([0, new], np.ones((2, 4)))
    assert len(rows) == 100 and rows.get([0, 109]).all()


def test_bad_ids_and_vectors_are_refused():
    (fixed := keras.layers.Embedding(10, 2, "ones", name="sites")).build()
    dynamic = DynamicEmbedding(2, 10, dtype="float16")
    for layer, ids, vectors, message in [
        (fixed, [1, 10], [[1, 2]] * 2, "has the ids 0 to 9, and not 10"),
        (fixed, [-1], [[1, 2]], "and not -1"),
        (fixed, ["a"], [[1, 2]], "sites takes whole numbers as ids"),
        (dynamic, [1.5], [[1, 2]], "takes whole numbers or strings"),
        (dynamic, [1, "1"], [[1, 2]] * 2, "takes whole numbers or strings"),
        (dynamic, [2**63], [[1, 2]], "does not fit an int64"),
        (dynamic, [None], [[1, 2]], "takes whole numbers or strings"),
        (dynamic, [1], [1, 2], r"of the shape \(1, 2\)"),
        (dynamic, [1], [["1", "2"]], "must be numbers"),
        (dynamic, [1, 2], [[1, 2], [1e6, 2]], "id 2 is not finite as float16"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            table(layer).set(ids, vectors)
    assert not len(table(dynamic)) and (table(fixed).get(range(10)) == 1).all()
    for layer, message in (
        (keras.layers.Dense(1), "takes an"),
        (keras.layers.Embedding(1, 1), "yet"),
    ):
        with pytest.raises(ValueError, match=message):
            table(layer)
    fixed.enable_lora(1)
    with pytest.raises(ValueError, match="LoRA"):
        table(fixed)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_go_out_and_in_without_passing_through_the_client(make, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(stored_rows, "FILE_BYTES", 100_000)
    monkeypatch.setattr(parquet_rows, "SPAN_BYTES", 1)
    rows, other, ids = table(layer := make(dtype=dtype)), table(make(dtype=dtype)), np.arange(ROWS)
    rows.set(ids[1::2], np.random.default_rng(0).random((ROWS // 2, 4)))
    layer(np.array([2]), training=True)  # which awaits admission
    ask, received = ClusterStores.ask, []
    with monkeypatch.context() as patch:
        note = lambda arrays: received.extend(a.nbytes for a in arrays) or arrays  # noqa: E731
        patch.setattr(ClusterStores, "ask", lambda *a: note(a[3:]) and 0 or note(ask(*a)))
        rows.to_parquet(tmp_path / "out")
        other.load_parquet(tmp_path / "out")
    assert sum(received) < 5000
    np.testing.assert_array_equal(other.get(ids), rows.get(ids))
    found = pq.read_table(tmp_path / "out")
    assert len(other) == len(rows) == len(found) == len(set(found["id"].to_pylist()))
    assert found.schema.types[0] == pa.int64() and found.schema.types[1].value_type == pa.float32()
    assert [name for name in os.listdir(tmp_path / "out") if name[0] != "p"] == ["_SUCCESS"]
    with pytest.raises(FileExistsError, match="already has part-"):
        rows.to_parquet(tmp_path / "out")


def test_an_empty_table_has_a_file(tmp_path):
    (rows := table(DynamicEmbedding(4, 10))).to_parquet(tmp_path)
    rows.load_parquet(tmp_path)
    assert pq.read_table(tmp_path).column_names == ["id", "vector"] and not len(rows)


def test_files_as_others_write_them_are_loaded_and_the_last_row_of_an_id_counts(make, tmp_path):
    ids, rows = np.arange(0, ROWS, 97), table(make())
    write(tmp_path / "0.parquet", np.tile(ids, 2), [[9.0] * 4] * 2 * len(ids), row_group_size=100)
    kinds = [
        (pa.int32(), pa.list_(pa.float64())),
        (pa.uint64(), pa.large_list(pa.int64())),
        (pa.decimal128(20), pa.list_(pa.float32(), 4)),
    ]
    for number, (kind, vector) in enumerate(kinds):
        own = ids[number::3]
        columns = {
            "Vector ": pa.array(vectors_of(own).astype(int).tolist()).cast(vector),
            "note": ["text"] * len(own),
            "ID": pa.array(map(decimal.Decimal, own.tolist())).cast(kind),
        }
        pq.write_table(pa.table(columns), tmp_path / f"{number + 1}.parquet")
    (tmp_path / "_SUCCESS").touch()
    rows.load_parquet(tmp_path)
    np.testing.assert_array_equal(rows.get(ids), vectors_of(ids))


def test_a_bad_file_is_refused_before_any_row_is_loaded(make, tmp_path):
    rows, good = table(layer := make()), write(tmp_path / "good.parquet", [1, 2])
    four, bad = [1.0] * 4, tmp_path / "bad.parquet"
    cases = [
        ([3, None], [four] * 2, "An id is null"),
        ([3.0], [four], "The ids of .* are double"),
        ([3], [four[:3]], "have 3 numbers on average"),
        ([3, 4], [four[:3], [*four, 1]], "id 3 has 3 numbers"),
        ([3, 4], [four, None], "is null"),
        ([3], [[1, 2, 3, np.nan]], "id 3 is not finite"),
        ([3], ["1,2,3,4"], "are string, and not lists of numbers"),
    ]
    if not isinstance(layer, DynamicEmbedding):
        cases += ([ROWS], [four], "and not 80000"), (["a"], [four], "takes whole numbers")
    for ids, vectors, message in cases:
        with pytest.raises(ValueError, match=f"(?=.*bad.parquet)(?=.*{message})"):
            rows.load_parquet([good, write(bad, ids, vectors)])
    pq.write_table(pa.table({"key": [1], "vector": [four]}), bad)
    with pytest.raises(ValueError, match=r"has no column 'id'. It has \['key', 'vector'\]"):
        rows.load_parquet([good, bad])
    bad.write_text("id,vector\n")
    with pytest.raises(ValueError, match="bad.parquet"):
        rows.load_parquet(tmp_path)
    with pytest.raises(FileNotFoundError, match="No file matches .*absent"):
        rows.load_parquet([good, tmp_path / "absent*"])
    assert not rows.get([1, 2, 3, 4]).any()


def test_more_ids_than_fit_are_refused_first(scope, tmp_path):
    with scope():
        rows = table(DynamicEmbedding(4, 4000, name="ads"))
    rows.set([-1, 0], np.ones((2, 4)))
    with pytest.raises(ValueError, match="ads has no room for 3,999 more ids, since it has 2"):
        rows.load_parquet(write(tmp_path / "ads.parquet", np.arange(4000)))
    assert len(rows) == 2 and rows.get(0).tolist() == [1] * 4
    rows.load_parquet(write(tmp_path / "ads.parquet", np.tile(np.arange(3999), 2)))
    assert len(rows) == 4000 and rows.get(-1).tolist() == [1] * 4


def test_files_that_no_ps_sees_pass_through_the_client(client, tmp_path, monkeypatch, caplog):
    with client.strategy.scope():
        rows, other = (table(DynamicEmbedding(4, 4000)) for _ in range(2))
    rows.set(ids := np.arange(1000), vectors_of(ids))
    check, run, kinds = Holder.check_access, row_files.run_errand, set()
    monkeypatch.setattr(Holder, "check_access", lambda holder, file: check(holder, f"/none{file}"))
    monkeypatch.setattr(
        row_files, "run_errand", lambda *a, **k: kinds.add(k["kind"]) or run(*a, **k)
    )
    rows.to_parquet(tmp_path)
    other.load_parquet(tmp_path)
    np.testing.assert_array_equal(other.get(ids), vectors_of(ids))
    assert kinds == {"write", "count", "load"} and "will pass through the client" in caplog.text


def test_a_file_has_the_rows_of_one_moment_while_steps_run(client, tmp_path):
    with client.strategy.scope():
        layer, optimizer = DynamicEmbedding(4, 4000), keras.optimizers.SGD(1.0)
        optimizer.build(layer.trainable_weights)
    table(layer).set(range(3000), np.zeros((3000, 4)))
    train_all = functools.partial(train, layer, optimizer, np.arange(3000))
    step, done = tf.function(lambda: client.strategy.run(train_all)), threading.Event()

    def keep_training():
        while not done.is_set():
            client.schedule(step).fetch(LIMIT)

    training = in_background(keep_training)
    until(lambda: training.done() or table(layer).get(0)[0] < -3)
    table(layer).to_parquet(tmp_path)
    done.set()
    training.result(LIMIT)
    values = np.stack(pd.read_parquet(tmp_path).vector)
    assert values.shape == (3000, 4) and values.min() == values.max() < -3


def test_rows_that_are_set_with_no_step_are_saved_but_never_before_a_restore(solo, tmp_path):
    def saved():
        psclient.restore(tmp_path, layer=(restored := DynamicEmbedding(1, 10)))
        return table(restored).get(5)

    with solo() as client:
        with client.strategy.scope():
            layer = DynamicEmbedding(1, 10)
        client.checkpoint(tmp_path, every=datetime.timedelta(seconds=0.05), layer=layer).save()
        table(layer).set([5], [[2]])
        until(lambda: saved() == 2)
    with solo() as client:
        client.checkpoint(tmp_path, every=100, layer=layer)
        table(layer).set([5], [[3]])  # pretrained rows, which the restore was going to replace
    assert saved() == 2


def test_a_load_fails_soon_after_a_ps_that_it_sends_rows_to_has_frozen(
    connect, servers, tmp_path, monkeypatch
):
    with connect(servers.cluster(workers=1, ps=2, token=""), ps_timeout=1).strategy.scope():
        rows = table(DynamicEmbedding(4, 4000))
    check = stored_rows.StoredRows._check_room
    monkeypatch.setattr(
        stored_rows.StoredRows, "_check_room", lambda *a: check(*a) or servers.freeze("ps", 1)
    )
    loading = in_background(rows.load_parquet, write(tmp_path / "in.parquet", np.arange(100)))
    assert isinstance(loading.exception(LIMIT), psclient.ParameterServerFailureError)
    servers.kill("ps", 1)
    with pytest.raises(psclient.ParameterServerFailureError):
        rows.to_parquet(tmp_path / "out")
    assert not os.listdir(tmp_path / "out")
