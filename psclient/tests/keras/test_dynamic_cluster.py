"""`DynamicEmbedding` on real servers: races, faults, checkpoints and exports."""

import gc
import json
import urllib.request

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.keras import DynamicEmbedding, RowwiseAdagrad, Trainer
from psclient.tests.keras.test_dynamic import counter, counting_step, values
from psclient.tests.models import keras_is_before
from psclient.tests.support import run_python, until
from psclient.variables import entries


def counting_job(client, capacity, optimizer=None, **options):
    with client.strategy.scope():
        layer = counter(capacity, name="ads", **options)
        optimizer = optimizer() if optimizer else keras.optimizers.SGD(1.0)
    count = tf.function(counting_step(layer, optimizer), autograph=False)
    return layer, optimizer, lambda ids: client.schedule(count, (tf.constant(ids, tf.int64),))


def adagrad():
    return keras.optimizers.Adagrad(1.0, initial_accumulator_value=3)


@pytest.mark.slow
def test_three_workers_race_on_new_ids_and_survive_faults(connect, servers):
    client = connect(servers.cluster(workers=3, ps=2, token=""), worker_timeout=2)
    layer, _, count = counting_job(client, 3000)
    batches = [np.arange(50) + 50 * (step // 6) for step in range(240)]
    for batch in batches:
        count(batch)
    client.join()
    assert layer.size() == 2000 and values(layer, range(2000)) == [7] * 2000
    assert all(ps.bytes > 3000 * 20 / 2 for ps in client.status().ps.values())
    assert sum(worker.steps > 0 for worker in client.status().workers.values()) == 3

    rng = np.random.default_rng(0)
    for fault in "cancel", servers.kill, servers.freeze:
        steps = [count(rng.integers(2**40, size=50)) for _ in range(80)]
        steps[20].fetch()
        if fault == "cancel":
            [step.cancel() for step in reversed(steps)]
        else:
            fault("worker", int(fault == servers.kill))
        client.join(timeout=60)
    with pytest.warns(UserWarning, match="ads is full"):
        table = client.status().tables["ads"]
    ids, marks = layer.entries.numpy().T
    assert table.rows == len(set(ids[marks > 0])) == table.admissions - table.evictions == 3000
    assert min(values(layer, ids)) >= 1


def test_checkpoints_move_to_other_ps_tasks_and_a_larger_table(connect, cluster, tmp_path):
    client = connect(cluster)
    layer, optimizer, count = counting_job(client, 100_000, adagrad, admit_after=2, expire_after=3)
    checkpointer = client.checkpoint(tmp_path, layer=layer, optimizer=optimizer)
    checkpointer.save()
    for ids in [-5, -5, -5, -5], [*range(100)] * 2, [200] * 4, [300, 300, 300, 301]:
        count((ids * 50)[:200] if len(set(ids)) == 1 else ids).fetch()
    path, before = checkpointer.save(), values(layer, range(-5, 302))
    assert {shape[0] for _, shape in tf.train.list_variables(path) if shape} == {1, 103}
    client.close()

    client = connect({"worker": cluster.spec["worker"], "ps": [cluster.spec["ps"][0]]})
    small, *_ = counting_job(client, 100)
    with pytest.raises(ValueError, match="with 103 ids, but the table has a capacity of 100"):
        client.checkpoint(tmp_path, layer=small).restore()
    layer, optimizer, count = counting_job(client, 200_000, adagrad, admit_after=2, expire_after=3)
    assert client.checkpoint(tmp_path, layer=layer, optimizer=optimizer).restore()
    assert values(layer, range(-5, 302)) == before and layer.size() == 102
    count([300, 301]).fetch()
    expected = [0, 1 + 3 / 6**0.5 + 1 / 7**0.5, 1.5]
    assert values(layer, [0, 300, 301]) == pytest.approx(expected)


def test_a_full_table_moves_in_ranges_and_only_a_warm_start_drops_its_oldest_rows(
    connect, cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(entries, "RANGE_BYTES", 8000)
    client = connect({"worker": cluster.spec["worker"], "ps": [cluster.spec["ps"][0]]})
    layer, optimizer, count = counting_job(client, 2048, adagrad)
    for start in range(0, 2048, 256):
        count(range(start, start + 256)).fetch()
    client.checkpoint(tmp_path, layer=layer, optimizer=optimizer).save()
    client.close()

    client = connect(cluster)
    same, optimizer, _ = counting_job(client, 2048, adagrad)
    checkpointer = client.checkpoint(tmp_path, layer=same, optimizer=optimizer)
    assert checkpointer.restore() and values(same, range(2048)) == [1.5] * 2048
    checkpointer.close()
    del same, optimizer, _, checkpointer
    gc.collect()
    layer, *_ = counting_job(client, 2000, adagrad)
    assert "used last" in client.warm_start(tmp_path, layer=layer).loaded["layer/rows"]
    found = values(layer, range(2048))
    assert found[256:] == [1.5] * 1792 and found.count(1.5) == layer.size() == 2000
    metrics = urllib.request.urlopen(client.dashboard() + "metrics").read().decode()
    assert f'psclient_table_rows{{table="ads"}} {layer.size()}.0' in metrics


@pytest.mark.slow
def test_recover_refills_a_ps_that_restarted(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=1, ps=2, token=""))
    layer, optimizer, count = counting_job(client, 5000, adagrad)
    count(range(100)).fetch()
    client.checkpoint(tmp_path, layer=layer, optimizer=optimizer).save()
    count(range(50, 150)).fetch()
    servers.restart("ps", 1, token="")
    until(lambda: client.status().ps[1].state == "lost")
    client.recover()
    assert values(layer, range(150)) == pytest.approx([1.5] * 100 + [0] * 50)
    count(range(99, 199)).fetch()
    assert values(layer, [99, 198]) == pytest.approx([1.5 + 5**-0.5, 1.5])
    assert client.status().tables["ads"].rows == 199


def test_it_keeps_every_id_up_to_its_capacity_and_is_one_thing_to_a_checkpoint(client, tmp_path):
    layer, optimizer, count = counting_job(client, 2048, adagrad)
    ids = np.random.default_rng(0).integers(2**62, size=2048)
    client.fetch([count(batch) for batch in ids.reshape(16, -1)])
    assert values(layer, ids) == [1.5] * 2048
    for part in {"optimizer": optimizer}, {"rows": layer.rows}:
        with pytest.raises(ValueError, match="DynamicEmbedding ads"):
            client.checkpoint(tmp_path, **part).save()
    checkpointer = client.checkpoint(tmp_path, layer=layer)
    checkpointer.save()
    count(ids[:9]).fetch()
    assert checkpointer.restore()  # with no slots, so those start afresh
    count(ids[:1]).fetch()
    assert values(layer, ids[:2]) == [2, 1.5]


@pytest.mark.parametrize("policy", ["mixed_float16", "float16", "bfloat16"])
def test_half_precision_trains_as_full_precision_does_and_is_saved(client, tmp_path, policy):
    def make(dtype):
        table = DynamicEmbedding(4, 3000, dtype=dtype, embeddings_initializer="zeros")
        head = keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
        model = keras.Sequential([keras.Input((), dtype="int64"), table, head])
        head.trainable, optimizer = False, keras.optimizers.Adam(0.01)
        scales = dtype == "mixed_float16"
        model.compile(
            keras.optimizers.LossScaleOptimizer(optimizer, 8) if scales else optimizer, "mse"
        )
        return model

    ids = np.arange(640) % 16
    with client.strategy.scope():
        model, restored = make(policy), make(policy)
    for fit in (local := make("float32")).fit, Trainer(model, client).fit:
        fit(ids, ids % 2 * 8 - 4, batch_size=32, verbose=0, shuffle=False)
    np.testing.assert_allclose(model(ids), local(ids), rtol=0.05)
    assert {slot.dtype for slot in model.optimizer.variables[-2:]} == {"float32"}
    client.checkpoint(tmp_path / "saved", model=model).save()
    client.warm_start(tmp_path / "saved", model=restored)
    model.save(tmp_path / "model.keras")
    for copy in restored, keras.saving.load_model(tmp_path / "model.keras"):
        np.testing.assert_array_equal(copy(ids), model(ids))
        np.testing.assert_array_equal(
            *(np.sort(m.optimizer.variables[-1], 0) for m in (copy, model))
        )


def test_rowwise_adagrad_keeps_one_number_for_each_row_through_a_warm_start(client, tmp_path):
    def job(capacity):
        with client.strategy.scope():
            dynamic = DynamicEmbedding(8, capacity, embeddings_initializer="ones")
            fixed = keras.layers.Embedding(capacity, 8, "ones")
            ids = keras.Input((), dtype="int64")
            model = keras.Model(ids, keras.layers.Add()([dynamic(ids), fixed(ids)]))
            model.compile(RowwiseAdagrad(1.0, 3, 0), lambda _, rows: -tf.reduce_sum(rows, 1))
        return model, lambda: Trainer(model, client).fit(np.int64([5]), np.zeros(1), verbose=0)

    (first, train), (grown, train_on) = job(50_000), job(60_000)
    train()
    assert [slot.shape for slot in first.optimizer.variables[2:]] == [(50_000,)] * 2
    client.checkpoint(tmp_path, model=first).save()
    client.warm_start(tmp_path, model=grown)
    train_on()
    assert grown(np.int64([5])).numpy() == pytest.approx(2 * (1.5 + 5**-0.5))


ASKED = {"user": ["u1", "u2", "new"], "tags": [[1, 2], [0, 9], [8, 9]]}
LOAD_ELSEWHERE = """
import json, os, sys, tensorflow as tf
plain = json.loads(sys.argv[1])
asked = {"user": tf.constant(plain["user"]), "tags": tf.constant(plain["tags"], "int64")}
os.chdir(sys.argv[2])
loaded = tf.saved_model.load("export")
found = [loaded.serve(asked), *loaded.signatures["serving_default"](**asked).values()]
with tf.Graph().as_default(), tf.compat.v1.Session() as session:  # as TensorFlow Serving does
    graph = tf.compat.v1.saved_model.load(session, ["serve"], "export")
    signature = graph.signature_def["serving_default"]
    feed = {signature.inputs[name].name: value for name, value in plain.items()}
    found += session.run([each.name for each in signature.outputs.values()], feed)
assert "psclient" not in sys.modules
import keras, numpy as np, psclient.keras
model = keras.saving.load_model("model.keras")
model.export("local", verbose=False)
local = tf.saved_model.load("local")
found += [model(asked), local.serve(asked)]
model.save_weights("local.weights.h5")
print(json.dumps(np.array(found).tolist()))
"""


def click_model(capacity):
    inputs = {
        "user": keras.Input((), dtype="string", name="user"),
        "tags": keras.Input((2,), dtype="int64", name="tags"),
    }
    users = DynamicEmbedding(4, capacity, name="users")(inputs["user"])
    tags = DynamicEmbedding(4, 50, combiner="mean", name="tag_rows")(inputs["tags"])
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()([users, tags])))
    for_tables = keras.optimizers.Adagrad(0.5)
    if keras_is_before("3.15"):  # which has no MultiOptimizer
        model.compile(for_tables, "mse")
        return model
    mapping = keras.optimizers.OptimizerMap(keras.optimizers.RMSprop(0.02), {".*rows": for_tables})
    model.compile(keras.optimizers.MultiOptimizer(mapping), "mse")
    return model


@pytest.mark.slow
def test_a_trained_model_is_exported_saved_and_warm_started(client, tmp_path):
    numbers = np.arange(1280) % 40
    x = {"user": np.char.mod("u%d", numbers), "tags": np.stack([numbers % 3, -numbers % 5], 1)}
    data = psclient.ShardedDataset.from_arrays((x, numbers % 2), 64)
    with client.strategy.scope():
        model = click_model(5000)
    trainer = Trainer(model, client)
    losses = trainer.fit(data, epochs=4, verbose=0).history["loss"]
    assert min(losses) < 0.02  # RMSprop can leave a loss of 0 again
    asked = {"user": tf.constant(ASKED["user"]), "tags": tf.constant(ASKED["tags"], tf.int64)}
    expected = trainer.predict(tf.data.Dataset.from_tensors(asked), verbose=0)
    assert [table.rows for table in client.status().tables.values()][-2:] == [40, 5]

    model.export(tmp_path / "export", verbose=False)
    model.save(tmp_path / "model.keras")
    out = run_python(LOAD_ELSEWHERE, json.dumps(ASKED), tmp_path)
    np.testing.assert_allclose(json.loads(out.splitlines()[-1]), [expected] * 5, atol=1e-6)

    client.checkpoint(tmp_path / "checkpoints", model=model).save()
    with client.strategy.scope():
        larger, same = click_model(9000), click_model(5000)
    report = client.warm_start(tmp_path / "checkpoints", model=larger)
    assert "model/users/rows" in report.loaded and not report.not_found
    same.load_weights(tmp_path / "local.weights.h5")
    np.testing.assert_allclose([larger(asked), same(asked)], [expected] * 2, atol=1e-6)


def test_a_mutable_hash_table_in_the_scope_is_warned_of(client):
    with client.strategy.scope(), pytest.warns(UserWarning, match="DynamicEmbedding") as caught:
        tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
        keras.layers.StringLookup()
        with tf.device("/job:ps/task:0"):
            tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    assert len(caught) == 1
