"""Chains of increments: what is written, when, and what is read back."""

import datetime
import glob
import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.checkpoints import autosave, saving, storage
from psclient.checkpoints.frozen_tables import FrozenTables
from psclient.checkpoints.saver import Want
from psclient.tests.checkpoints.chained_tables import WIDTH, Tables, begin, bytes_in, increment
from psclient.tests.checkpoints.test_directories import empty, flip_a_byte, halve
from psclient.tests.support import LIMIT, counter, in_background, until

pytestmark = pytest.mark.shared_client
MANY = 20_000


def names_in(directory):
    return sorted(os.path.relpath(path, directory) for path in directory.rglob("*.index"))


def fulls_in(directory):
    return sorted(path.stem for path in directory.glob("*.index"))


def model_on(client, rows=MANY, optimizer="adagrad", first=()):
    with client.strategy.scope():
        table = keras.layers.Embedding(rows, WIDTH, name="table")
        layers = [keras.Input((), dtype="int64"), *first, table, keras.layers.Dense(1, name="out")]
        (model := keras.Sequential(layers)).compile(optimizer, "mse")
    return model, psclient.keras.Trainer(model, client)


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_an_increment_holds_what_has_changed_and_plain_tensorflow_does_not_see_it(
    client, tmp_path, optimizer
):
    tables = Tables(client, optimizer, rows=MANY, capacity=MANY).build().train(range(MANY))
    full = client.checkpoint(tmp_path, **tables.trackables).save()
    at_full, before = tables.fixed.embeddings.numpy(), bytes_in(tmp_path)
    full = client.checkpoint(tmp_path, keep=1, **tables.trackables).save()
    tables.train(range(2000))
    path = increment(client, tmp_path)
    changed = 2000 * (2 * 4 * WIDTH * (3 if optimizer == "adam" else 2) + 16)
    assert changed < bytes_in(tmp_path) - before < 1.1 * changed
    assert tf.train.latest_checkpoint(tmp_path) == full
    plain = keras.layers.Embedding(MANY, WIDTH)
    plain.build()
    tf.train.Checkpoint(fixed=plain).restore(full).expect_partial()
    np.testing.assert_equal(plain.embeddings.numpy(), at_full)
    with pytest.raises(tf.errors.NotFoundError):
        tf.train.Checkpoint(fixed=plain).restore(path)


def test_a_fit_writes_only_what_has_changed_since_the_last_save(client, tmp_path):
    (model, trainer), data = model_on(client), (np.arange(64), np.ones(64))
    checkpointer = client.checkpoint(tmp_path, every=10**6, keep=None, model=model)
    checkpointer.save()  # before the optimizer has slots
    first = bytes_in(tmp_path)
    for _ in range(3):
        trainer.fit(*data, verbose=0)
    assert fulls_in(tmp_path) == ["ckpt-1"] and len(names_in(tmp_path)) == 4
    assert bytes_in(tmp_path) - first < first / 8
    increment(client, tmp_path)
    expected, files = [each.numpy() for each in model.optimizer.variables], set(tmp_path.rglob("*"))
    trainer.fit(*data, epochs=0, verbose=0)
    assert set(tmp_path.rglob("*")) == files

    later, trainer = model_on(client)
    assert client.checkpoint(tmp_path, model=later).restore()
    trainer.fit(*data, epochs=0, verbose=0)
    assert set(tmp_path.rglob("*")) == files
    np.testing.assert_equal([each.numpy() for each in later.optimizer.variables], expected)
    later.layers[0].embeddings.assign_add(np.ones((MANY, WIDTH)))  # which is no step
    trainer.fit(*data, epochs=0, verbose=0)
    assert len(names_in(tmp_path)) == 6


def test_increments_come_by_steps_and_a_chain_as_large_as_a_checkpoint_ends(client, tmp_path):
    tables, count = Tables(client, rows=4000).build(), counter(client)
    step = tf.function(
        lambda: tables._step(tf.range(200, dtype="int64") + 200 * count.assign_add(1))
    )
    checkpointer = client.checkpoint(tmp_path, increments=2, keep=1, n=count, **tables.trackables)
    checkpointer.save()
    for _ in range(7):
        client.schedule(step)
    client.join()
    assert names_in(tmp_path)[1:] == [f"ckpt-1_increments/increment-{n}.index" for n in (1, 2, 3)]
    for _ in range(7):
        client.schedule(step)
    client.join()
    assert fulls_in(tmp_path) == ["ckpt-2"] and not (tmp_path / "ckpt-1_increments").exists()
    expected = tables.state()
    checkpointer.close()  # which saves in full
    assert names_in(tmp_path) == ["ckpt-3.index"] and psclient.restore(tmp_path, n=count)
    assert count.numpy() == 14 and psclient.restore(tmp_path, **tables.train([1]).trackables)
    np.testing.assert_equal(tables.state(), expected)


@pytest.mark.parametrize(
    ("options", "is_on"),
    [({"every": 10**6}, True), ({}, False), ({"every": 10**6, "increments": False}, False)],
)
def test_increments_are_on_by_default_only_with_every(
    client, tmp_path, monkeypatch, options, is_on
):
    assert autosave.DEFAULT_INCREMENTS == datetime.timedelta(minutes=1)
    monkeypatch.setattr(autosave, "DEFAULT_INCREMENTS", datetime.timedelta(milliseconds=10))
    monkeypatch.setattr(autosave, "MOST_PAUSED_SHARE", 1)
    count = counter(client)
    client.checkpoint(tmp_path / "tested", count=count, **options).save()
    client.checkpoint(tmp_path / "clock", increments=autosave.DEFAULT_INCREMENTS * 10, count=count)
    client.schedule(tf.function(lambda: count.assign_add(1))).fetch()
    until(lambda: names_in(tmp_path / "clock") and len(names_in(tmp_path / "tested")) == 1 + is_on)


@pytest.mark.parametrize("value", [0, True, -1, 1.5, "1m", datetime.timedelta(0)])
def test_a_bad_interval_is_refused(client, tmp_path, value):
    with pytest.raises(ValueError, match="increments must be .* or False, not"):
        client.checkpoint(tmp_path, increments=value, count=counter(client))


def remove_all(file):
    for each in glob.glob(f"{file.rpartition('.')[0]}.*"):
        os.remove(each)


def test_a_damaged_increment_ends_the_chain_there_and_is_named(client, tmp_path):
    directory, tables = tmp_path / "run", Tables(client, "adam").build().train(range(200))
    checkpointer = client.checkpoint(directory, **tables.trackables)
    paths, states = [checkpointer.save()], [tables.state()]
    for first in 0, 50, 100:
        tables.train(range(first, first + 40))
        paths.append(increment(client, directory))
        states.append(tables.state())
    shutil.copytree(directory, tmp_path / "whole")
    files = [(n, file) for n in (1, 2, 3) for file in sorted(glob.glob(f"{paths[n]}.*"))]
    ways = halve, empty, flip_a_byte, os.remove, remove_all
    for number, (n, file) in enumerate([*files, (3, f"{paths[3]}.index")] * 2):
        ways[number % 5](file)
        with pytest.warns(UserWarning, match=f"{paths[n - 1]}, because {paths[n]}"):
            assert checkpointer.restore()
        np.testing.assert_equal(tables.state(), states[n - 1])
        shutil.copytree(tmp_path / "whole", directory, dirs_exist_ok=True)

    flip_a_byte(f"{paths[2]}.index")
    with pytest.warns(UserWarning, match="increment-2.index is short or corrupt"):
        client.warm_start(directory, **tables.trackables)
        checkpointer.restore()
    assert increment(client, directory).endswith("ckpt-2")
    with pytest.raises(tf.errors.DataLossError, match="increment-2.index"):
        psclient.restore(paths[3], **tables.trackables)


def test_a_chain_outlasts_its_list_and_is_not_added_to_once_it_has_a_gap(client, tmp_path):
    tables = Tables(client).build()
    checkpointer = client.checkpoint(tmp_path, **tables.trackables)
    checkpointer.save()
    for ids in [1], [2]:
        (tmp_path / "ckpt-1_increments" / "increments").unlink(missing_ok=True)
        path = tables.train(ids) and increment(client, tmp_path)
    assert psclient.restore(tmp_path, **tables.trackables) == path
    os.remove(tmp_path / "ckpt-1_increments" / "increment-1.index")
    assert increment(client, tmp_path).endswith("ckpt-2")


def test_an_increment_that_fails_loses_no_change(client, tmp_path):
    tables, weight = Tables(client).build().train([1]), keras.Variable(np.ones(3))
    client.checkpoint(tmp_path, weight=weight, **tables.trackables).save()
    tables.train(range(100))
    good = tables.fixed.embeddings.numpy()
    tables.fixed.embeddings.value.scatter_add(
        tf.IndexedSlices(np.full((1, WIDTH), np.nan, "f"), [7])
    )
    with pytest.raises(ValueError, match="fixed/embeddings is not finite"):
        increment(client, tmp_path)
    assert sorted(os.listdir(tmp_path))[:2] == ["checkpoint", "checkpoint.lock"]
    assert not list(tmp_path.glob("*_increments"))
    tables.fixed.embeddings.value.scatter_update(tf.IndexedSlices(good[7:8], [7]))
    increment(client, tmp_path)
    expected = tables.state()
    psclient.restore(tmp_path, **tables.train([1, 2]).trackables)
    np.testing.assert_equal(tables.state(), expected)


def test_increments_go_on_while_a_full_checkpoint_is_written(client, tmp_path):
    tables = Tables(client).build().train([1])
    checkpointer = client.checkpoint(tmp_path, keep=1, **tables.trackables)
    checkpointer.save()
    finish, at_full = begin(client, tmp_path, Want.FULL), tables.state()
    assert "ckpt-1_increments" in (tables.train([2]) and increment(client, tmp_path))
    later, twin = tables.state(), Tables(client).build()
    with pytest.MonkeyPatch.context() as patch:  # as if the chief were killed just then
        patch.setattr("psclient.checkpoints.saver.Saver._overtake", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            finish()
    for path, expected in (tmp_path, later), (tmp_path / "ckpt-2", at_full):
        psclient.restore(path, **twin.trackables)
        np.testing.assert_equal(twin.state(), expected)

    finish = tables.train([3]) and begin(client, tmp_path, Want.FULL)
    tables.train([4]) and increment(client, tmp_path)
    finish()
    assert names_in(tmp_path) == ["ckpt-3.index", "ckpt-3_increments/increment-1.index"]
    psclient.restore(tmp_path, **twin.trackables)
    np.testing.assert_equal(twin.state(), tables.state())


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_workers_train_while_the_files_are_written(client, tmp_path, monkeypatch, kind):
    (model, trainer), ids = model_on(client), np.arange(MANY)
    trainer.fit(ids, ids % 2, batch_size=MANY, verbose=0)
    expected, write = model(ids).numpy(), FrozenTables.write

    def train_and_write(*args):
        in_background(lambda: trainer.evaluate(ids[:9], ids[:9], verbose=0)).result(LIMIT)
        client.schedule(tf.function(lambda: [each.assign(each * 2) for each in model.weights]))
        client.join(LIMIT)
        return write(*args)

    monkeypatch.setattr(FrozenTables, "write", train_and_write)
    if kind == "export":
        model.export(tmp_path, verbose=False)
        found = tf.saved_model.load(tmp_path).serve(ids)
    else:
        client.checkpoint(tmp_path, model=model).save()
        psclient.restore(tmp_path, model=(later := model_on(client)[0]))
        found = later(ids)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not np.allclose(model(ids), expected)


def test_a_chain_is_added_to_on_other_ps_tasks_and_read_with_no_cluster(connect, cluster, tmp_path):
    def state_after(ps, *batches):
        spec = {**cluster.spec, "ps": dict([*cluster.spec["ps"].items()][:ps])}
        with connect(
            spec,
            variable_partitioner=tf.distribute.experimental.partitioners.FixedShardsPartitioner(
                ps + 1
            ),
        ) as client:
            tables = Tables(client, "adam", capacity=3000).build()
            checkpointer = client.checkpoint(tmp_path, **tables.trackables)
            checkpointer.restore() or tables.train(range(600)) and checkpointer.save()
            tables.train(*batches) and increment(client, tmp_path)
            return tables.state()

    state_after(2, range(30), [5], [6])
    expected = state_after(1, range(20, 50), [7], [8], [9])
    assert fulls_in(tmp_path) == ["ckpt-1"]
    assert bytes_in(tmp_path / "ckpt-1_increments") < bytes_in(tmp_path) / 3
    for is_built in True, False:
        local = Tables(None, "adam", capacity=3000)
        psclient.restore(tmp_path, **(local.build() if is_built else local).trackables)
        np.testing.assert_equal((local if is_built else local.build()).state(), expected)


def test_the_slots_in_a_chain_are_carried_over_until_the_optimizer_is_built(client, tmp_path):
    tables = Tables(client, "adam").build().train(range(300))
    client.checkpoint(tmp_path, **tables.trackables).save()
    for ids in range(290, 330), range(5):
        tables.train(ids) and increment(client, tmp_path)
    for _ in range(2):
        later = Tables(client, "adam")
        (checkpointer := client.checkpoint(tmp_path, keep=1, **later.trackables)).restore()
        checkpointer.save()
    later.build()
    checkpointer.save()
    np.testing.assert_equal(later.state(), tables.state())


def test_a_warm_start_moves_the_changed_rows_of_a_chain_with_their_tokens(client, tmp_path):
    def model_of(tokens, dynamic):
        with client.strategy.scope():
            lookup = keras.layers.IntegerLookup(vocabulary=tokens, name="lookup")
            kind = psclient.keras.DynamicEmbedding if dynamic else keras.layers.Embedding
            table = kind(*((WIDTH, 3000) if dynamic else (len(tokens) + 1, WIDTH)), name="table")
            model = keras.Sequential([keras.Input((), dtype="int64"), lookup, table])
            model.compile("adam", "mse")
        return model

    for dynamic in False, True:
        tokens, directory = np.arange(2000) * 3, tmp_path / str(dynamic)
        trainer = psclient.keras.Trainer(old := model_of(tokens, dynamic), client)
        trainer.fit(tokens, np.ones((2000, WIDTH)), batch_size=1000, verbose=0)
        (checkpointer := client.checkpoint(directory, model=old)).save()
        trainer.fit(tokens[:50], np.ones((50, WIDTH)), verbose=0)
        increment(client, directory)
        assert bytes_in(directory / "ckpt-1_increments") < 8 * 2000 + 15_000  # no vocabulary
        client.warm_start(directory, model=(new := model_of([1, *tokens[::-1]], dynamic)))
        np.testing.assert_equal(new(tokens).numpy(), old(tokens).numpy())
        checkpointer.close()


def test_a_warm_start_into_a_smaller_table_keeps_the_newest_ids_of_a_chain(client, tmp_path):
    tables = Tables(client).build().train(range(200), range(200, 300))
    client.checkpoint(tmp_path, **tables.trackables).save()
    tables.train(range(30), range(1000, 1020)) and increment(client, tmp_path)
    client.warm_start(tmp_path, **(small := Tables(client, capacity=50).build()).trackables)
    ids = np.array([*range(30), *range(1000, 1020)])
    np.testing.assert_equal(small.state()["entries"][:, 0], ids)
    np.testing.assert_equal(small.dynamic(ids).numpy(), tables.dynamic(ids).numpy())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "Name what to load"),
        ({"count": tf.zeros}, ValueError, "trackable|does not fit"),
    ],
)
def test_restore_names_what_is_wrong(client, tmp_path, arguments, error, message):
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        psclient.restore(tmp_path, count=tf.Variable(0))
    client.checkpoint(tmp_path, count=counter(client)).save()
    with pytest.raises(ValueError, match="has count with shape"):
        psclient.restore(tmp_path, count=tf.Variable([0], dtype="int64"))
    with pytest.raises(error, match=message):
        psclient.restore(tmp_path, **arguments)


def test_a_long_chain_ends_at_the_start_of_a_fit_only_once_it_has_grown_far(client, tmp_path):
    count = counter(client)
    client.checkpoint(tmp_path, count=count).save()
    for increments in 2, 2:
        for _ in range(increments):
            count.assign_add(1)
            last = increment(client, tmp_path)
        found = begin(client, tmp_path, Want.CHANGES)()
        assert found == last if last.endswith("-2") else found.endswith("ckpt-2")


def test_a_job_on_a_url_notices_the_increments_of_another(client, tmp_path):
    tables, url = Tables(client).build(), f"file://{tmp_path}"
    (checkpointer := client.checkpoint(url, keep=1, **tables.trackables)).save()
    tables.train([1]) and increment(client, url)
    shutil.copytree(tmp_path, other := tmp_path.with_name("other"))
    client.checkpoint(other, **tables.trackables).restore()
    tables.train([2]) and increment(client, other)
    shutil.copytree(other, tmp_path, dirs_exist_ok=True)
    for action in lambda: increment(client, url), checkpointer.save, checkpointer.restore:
        with pytest.raises(RuntimeError, match="Another job has saved .*increment-2"):
            action()


def test_a_chain_that_the_client_has_lost_track_of_is_not_added_to(client, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    tables = Tables(client).build()
    (replaced := client.checkpoint(tmp_path, **tables.trackables)).save()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saving.StoredState, "_end", interrupt)  # which is just after the commit
        tables.train([1]) and increment(client, tmp_path)
    assert increment(client, tmp_path).endswith("ckpt-2")
    client.checkpoint(tmp_path, **tables.trackables)
    replaced.save()
    assert increment(client, tmp_path).endswith("ckpt-4")


def test_the_rows_of_a_refused_step_are_saved_as_they_are(client, tmp_path):
    tables = Tables(client, "adam", capacity=100).build().train(range(50), [0], [0])
    client.checkpoint(tmp_path, **tables.trackables).save()
    with pytest.raises(tf.errors.InvalidArgumentError, match="more different ids"):
        tables.dynamic(np.arange(500), training=True)
    tables.train([0]) and increment(client, tmp_path)
    psclient.restore(tmp_path, **(twin := Tables(client, "adam", capacity=100).build()).trackables)
    np.testing.assert_equal(twin.state(), tables.state())


def test_each_url_is_opened_with_its_own_login(monkeypatch):
    monkeypatch.setattr(storage, "_logins", {})
    logins = {"run-old": "a:1@", "run": "b:2@", "runs": "", "run/ckpt-7": "c:3@"}
    for name, login in logins.items():
        assert storage.locate(f"s3://{login}bucket/{name}") == f"s3://bucket/{name}"
    assert storage.locate("s3://bucket/run/ckpt-1") == "s3://bucket/run/ckpt-1"
    logins = {"run/ckpt-1.index": "b:2@", "run/ckpt-70.index": "b:2@", "run/ckpt-7.index": "c:3@"}
    for name, login in {**logins, "runs/ckpt-1": "", "run-old": "a:1@"}.items():
        assert storage.address_of(f"s3://bucket/{name}") == f"s3://{login}bucket/{name}"
    assert storage.address_of("s3://other/run") == "s3://other/run"


def test_the_pause_writes_no_file_and_a_save_leaves_none_in_memory(client, tmp_path):
    tables, data = Tables(client).build(), psclient.ShardedDataset.from_arrays(np.arange(4), 2)
    client.checkpoint(tmp_path, data=data, **tables.trackables)
    finish = begin(client, tmp_path)
    assert bytes_in(tmp_path / "ckpt-1_temp") == 0 and not list(tmp_path.glob("ckpt-1.*"))
    assert tf.io.gfile.glob("ram://psclient-save-*")
    assert finish() and not tf.io.gfile.glob("ram://psclient-save-*")
