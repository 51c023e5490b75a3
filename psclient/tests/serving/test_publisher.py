"""A served model that takes the published changes predicts what the trained one did."""

import datetime
import os
import shutil
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.keras import DynamicEmbedding, Publisher, RowwiseAdagrad, Trainer, table
from psclient.serving import publications, versions
from psclient.tests.serving.servers import Server
from psclient.tests.support import LIMIT, in_background, until

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

USERS, SITES = 6000, 3000
EVERY_ID = {"user": np.arange(1, USERS + 1), "site": np.arange(USERS) % SITES}


def click_model(optimizer="adagrad", capacity=2500, **options):
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "site")}
    users = DynamicEmbedding(4, capacity, name="users", **options)(inputs["user"])
    sites = keras.layers.Embedding(SITES, 4, name="sites")(inputs["site"])
    hidden = keras.layers.Dense(600, "tanh")(keras.layers.Concatenate()([users, sites]))
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile(optimizer, "mse")
    return model


def clicks(random, count=400):
    x = {"user": random.integers(1, USERS + 1, count), "site": random.integers(0, SITES, count)}
    return x, random.random((count, 1), "float32")


def is_version(path):
    return Path(path, "saved_model.pb").exists()


def size_of(path):
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())


def loaded_from(folder):
    """The newest version, with all its changes."""
    version = max(int(name) for name in os.listdir(folder) if name.isdigit())
    served = tf.saved_model.load(f"{folder}/{version}")
    for number in sorted(map(int, os.listdir(changes := f"{folder}/changes/{version}"))):
        served.apply_changes(f"{changes}/{number}")
    return served


def assert_serves(served, model, inputs=EVERY_ID):
    np.testing.assert_allclose(served.serve(inputs), model(inputs), atol=2e-6)


def one_table(layer):
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


def trainer_of(layer, optimizer):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def train(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(layer(ids, training=True) - 1))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    return train


@pytest.mark.shared_client
def test_fifty_rounds_with_evictions_are_served_without_psclient_during_requests(client, tmp_path):
    random = np.random.default_rng(0)
    with Server() as server:
        with client.strategy.scope():
            model = click_model(keras.optimizers.Adam(0.01), admit_after=2, expire_after=24)
            owners = DynamicEmbedding(1, 2500, name="owners", trainable=False)
            own = owners(model.input["user"])
            both = keras.Model(model.input, keras.layers.Concatenate()([own, model.output]))
        publisher, trainer = Publisher(both, tmp_path), Trainer(model, client)
        server("load", publisher.publish())
        server("send_requests", {k: ids[::8] for k, ids in EVERY_ID.items()}, EVERY_ID["user"][::8])
        for number in range(1, 51):
            x, y = clicks(random)
            trainer.fit(x, y, batch_size=200 if number % 10 else 50, verbose=0)
            table(owners).set(x["user"], x["user"][:, None])
            table(model.get_layer("users")).remove(random.integers(1, USERS, 20))
            assert server("apply", publisher.publish()) == [number, number]
            np.testing.assert_allclose(server("predict", EVERY_ID), [both(EVERY_ID)] * 2, atol=2e-6)
        answers, rows = server("end_requests")
    assert answers > 50 and rows > answers
    assert min(client.status().tables[name].evictions for name in ("users", "owners")) > 100


OPTIMIZERS = {
    "rowwise": lambda: RowwiseAdagrad(0.1),
    "adam": lambda: keras.optimizers.Adam(0.1),
    "momentum": lambda: keras.optimizers.SGD(0.1, momentum=0.5),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.1, momentum=0.5),
    "ftrl": lambda: keras.optimizers.Ftrl(0.1),
    "adamw": lambda: keras.optimizers.AdamW(0.1, 0.1),
    "ftrl with a schedule": lambda: keras.optimizers.Ftrl(
        keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_change_has_the_rows_that_move_with_no_gradient_and_few_others(tmp_path, name):
    layer, every = DynamicEmbedding(4, 50_000), np.arange(20_000)
    model, train = one_table(layer), trainer_of(layer, OPTIMIZERS[name]())
    table(layer).set(every, np.zeros((len(every), 4)) if name == "ftrl" else np.ones((20_000, 4)))
    train(every[:0])
    train(every[:50])
    publisher = Publisher(model, tmp_path)
    served = tf.saved_model.load(publisher.publish())
    for first in range(50, 250, 50):
        for _ in range(3):
            train(every[first : first + 50])
        served.apply_changes(change := publisher.publish())
        assert size_of(change) < 24 * 1000 or name in ("adamw", "ftrl with a schedule")
    assert_serves(served, model, every)  # only now, since a lookup has the rows catch up


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_served_table_grows_from_nothing_and_takes_any_id(tmp_path, dtype):
    layer = DynamicEmbedding(2, 5000, dtype=dtype)
    model, rows = one_table(layer), table(layer)
    publisher, odd = Publisher(model, tmp_path), [0, -1, 2**63 - 1, -(2**63)]
    served, every = tf.saved_model.load(publisher.publish()), np.r_[odd, np.arange(1, 3000) << 32]
    for count in 2, 40, 41, 3003:
        rows.set(every[:count], np.random.default_rng(count).random((count, 2)))
        rows.remove(every[count // 2 : count // 2 + 1])
        served.apply_changes(publisher.publish())
        np.testing.assert_array_equal(served.serve(every), rows.get(every))
    served = tf.saved_model.load(publisher.publish(full=True))  # which has spare rows
    rows.set([7], [[1, 2]])
    served.apply_changes(publisher.publish())
    np.testing.assert_array_equal(served.serve([7, 8, *every]), rows.get([7, 8, *every]))


def test_a_change_is_whole_when_more_ids_have_gone_than_the_table_remembers(tmp_path):
    layer, every = DynamicEmbedding(2, 100), np.arange(3000)
    publisher = Publisher(model := one_table(layer), tmp_path)
    table(layer).set(every[:100], np.ones((100, 2)))
    served = tf.saved_model.load(publisher.publish())
    for ids in every.reshape(-1, 100):
        layer(ids, training=True)
    served.apply_changes(publisher.publish())
    assert_serves(served, model, every)
    assert np.count_nonzero(served.serve(every)[:, 0]) == 100


@pytest.mark.parametrize("options", [{"admit_after": 2}, {"expire_after": 2}])
def test_an_id_that_earlier_weights_do_not_serve_is_removed(tmp_path, options):
    layer, every = DynamicEmbedding(2, 100, **options), np.arange(4)
    publisher = Publisher(model := one_table(layer), tmp_path)
    for ids in [1], [2, 2], [2, 2]:
        layer(np.array(ids), training=True)
    earlier = model.get_weights()
    layer(np.array([1, 2]), training=True)
    served = tf.saved_model.load(publisher.publish())
    assert served.serve(every)[1].numpy().all()
    model.set_weights(earlier)
    served.apply_changes(publisher.publish())
    assert not served.serve(every)[1].numpy().any()
    assert_serves(served, model, every)


def test_a_wrong_change_is_refused_and_changes_nothing(tmp_path):
    layer = DynamicEmbedding(1, 10)
    publisher, other = (Publisher(one_table(layer), tmp_path / name) for name in "ab")
    served, _ = tf.saved_model.load(publisher.publish()), other.publish()
    changes = []
    for value in 1, 2, 3:
        table(layer).set([value], [[value]])
        changes.append(publisher.publish())
    assert served.signatures["apply_changes"](path=tf.constant(changes[0]))["output_0"] == 1
    damaged = Path(shutil.copytree(changes[1], tmp_path / "damaged"))
    data = max(damaged.glob("*.data-00001-*"))
    data.write_bytes(data.read_bytes()[::-1])
    for path, message in {
        changes[0]: "is change 1, but this model needs change 2 next",
        changes[2]: "is change 3, but this model needs change 2 next",
        other.publish(): "is a change of another model",
        str(damaged): "[Cc]hecksum",
        str(tmp_path / "absent"): "absent",
    }.items():
        with pytest.raises(tf.errors.OpError, match=message):
            served.apply_changes(path)
        assert served.serve([1, 2, 3])[:, 0].numpy().tolist() == [1, 0, 0]
    for change in changes[1:]:  # of several threads that bring the same change, one succeeds
        tries = [in_background(served.apply_changes, change) for _ in range(4)]
        assert sum(each.exception(LIMIT) is None for each in tries) == 1
    assert served.serve([1, 2, 3])[:, 0].numpy().tolist() == [1, 2, 3]


def test_old_versions_are_deleted_and_a_new_publisher_goes_on(tmp_path, monkeypatch):
    layer = DynamicEmbedding(1, 10)
    model = one_table(layer)
    model.export(tmp_path / "3", verbose=False)  # the user's own
    (tmp_path / "changes/.unfinished/crash").mkdir(parents=True)
    first, second = Publisher(model, tmp_path), Publisher(model, tmp_path)
    monkeypatch.setattr(publications, "MOST_CHANGES", 2)
    paths = [each.publish() for each in (first, first, second, first, first, first, first)]
    names = "4", "changes/4/1", "5", "6", "changes/6/1", "changes/6/2", "7"
    assert paths == [str(tmp_path / name) for name in names]
    assert sorted(os.listdir(tmp_path)) == ["3", "6", "7", "changes"]
    assert sorted(os.listdir(tmp_path / "changes")) == [".lock", "6", "7"]
    shutil.rmtree(first.publish())  # no server could get past the gap
    assert is_version(first.publish())


def test_changes_that_outgrow_their_version_give_way_to_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr(publications, "LEAST_CHANGED_BYTES", 0)
    layer, every = DynamicEmbedding(16, 5000), np.arange(5000)
    publisher, kinds = Publisher(model := one_table(layer), tmp_path), []
    for count in 5000, 2400, 2400, 2400, 10:
        table(layer).set(every[:count], np.full((count, 16), len(kinds)))
        kinds.append(is_version(publisher.publish()))
    assert kinds == [True, False, False, True, False]
    assert_serves(loaded_from(tmp_path), model, every)


def test_with_no_cluster_a_change_has_only_the_rows_that_fit_has_changed(tmp_path):
    model, random = click_model(), np.random.default_rng(0)
    publisher = Publisher(model, tmp_path, every=2)
    model.fit(*clicks(random), batch_size=50, epochs=2, verbose=0, callbacks=[publisher])
    assert_serves(served := loaded_from(tmp_path), model)
    table(model.get_layer("sites")).set([5], [[1, 2, 3, 4]])
    served.apply_changes(change := publisher.publish())
    assert_serves(served, model)
    assert size_of(change) < 8000  # the small weights, and one row


def test_a_new_vocabulary_or_a_mutable_table_needs_a_new_version(tmp_path):
    words = keras.layers.StringLookup(vocabulary=["a", "b"])
    inputs = keras.Input((), dtype="string")
    model = keras.Model(inputs, keras.layers.Embedding(3, 2)(words(inputs)))
    publisher, asked = Publisher(model, tmp_path / "words"), tf.constant(["a", "c"])
    assert [is_version(publisher.publish()) for _ in range(2)] == [True, False]
    words.set_vocabulary(["c", "a"])
    assert is_version(publisher.publish())
    assert_serves(loaded_from(tmp_path / "words"), model, asked)

    class Counted(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0)

        def call(self, keys):
            return tf.reshape(self.counts.lookup(keys), [-1])

    model = keras.Model(inputs, (counted := Counted())(inputs))
    (publisher := Publisher(model, tmp_path / "counts")).publish()
    counted.counts.insert(["c"], [3.0])
    assert tf.saved_model.load(publisher.publish()).serve(asked).numpy().tolist() == [0, 3]


@pytest.mark.parametrize("name", ["users", "sites"])
def test_weights_that_are_not_finite_are_not_published(tmp_path, name):
    model = click_model()
    table(model.get_layer("users")).set([1], np.ones((1, 4)))
    served = tf.saved_model.load((publisher := Publisher(model, tmp_path)).publish())
    weight = model.get_layer(name).trainable_weights[0]
    good = weight.numpy()
    weight.assign(good * np.nan)
    for full in False, True:
        with pytest.raises(ValueError, match=f"{name}/.* is not finite, so nothing was published"):
            publisher.publish(full)
    weight.assign(good + 1)
    served.apply_changes(publisher.publish())
    assert_serves(served, model)
    assert sorted(os.listdir(tmp_path)) == ["1", "changes"]


def test_bad_arguments_are_refused(tmp_path):
    model = one_table(DynamicEmbedding(1, 10))
    for arguments, message in [
        ((model.layers[0], tmp_path), "takes a Keras 3 model"),
        ((model, None), "folder must be a path"),
        ((model, "s3://user:secret@bucket/models"), "cannot write to s3://, where"),
        ((model, tmp_path, 0), "every must be a number of batches or"),
    ]:
        with pytest.raises(ValueError, match=message):
            Publisher(*arguments)

    class Tower(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(ValueError, match="inputs of tower.* are not known. Pass input_signature"):
        Publisher(Tower(), tmp_path).publish()
    with pytest.raises(ValueError, match="input_signature must be a list"):
        Publisher(model, tmp_path, input_signature=tf.TensorSpec([None])).publish()


@pytest.mark.shared_client
def test_training_goes_on_while_a_callback_writes(client, tmp_path, monkeypatch):
    add_version, may_end, batches = versions.VersionFolder.add_version, threading.Event(), []

    def slowly(*arguments):
        assert may_end.wait(LIMIT)
        return add_version(*arguments)

    def at_epoch_begin(epoch, logs):
        if epoch == 1:  # as if it now waited for files
            assert len(batches) == 8 and not (tmp_path / "1").exists()
            may_end.set()
            until((tmp_path / "changes/1/1").exists)
            assert_serves(loaded_from(tmp_path), model)

    monkeypatch.setattr(versions.VersionFolder, "add_version", slowly)
    with client.strategy.scope():
        model = click_model()
    hooks = keras.callbacks.LambdaCallback(
        on_epoch_begin=at_epoch_begin, on_train_batch_end=lambda batch, logs: batches.append(batch)
    )
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)
    callbacks = [Publisher(model, tmp_path, datetime.timedelta(microseconds=1)), hooks, stopping]
    data = clicks(np.random.default_rng(0))
    Trainer(model, client).fit(*data, batch_size=50, epochs=2, verbose=0, callbacks=callbacks)
    assert_serves(loaded_from(tmp_path), model)  # with the best weights, which came back last


@pytest.mark.shared_client
def test_a_failure_to_write_stops_fit(client, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(versions.VersionFolder, "add_version", refuse)
    with client.strategy.scope():
        model = click_model()
    data, callbacks = clicks(np.random.default_rng(0)), [Publisher(model, tmp_path, 1)]
    with pytest.raises(OSError, match="No space"):
        Trainer(model, client).fit(*data, epochs=10_000, verbose=0, callbacks=callbacks)
    assert os.listdir(tmp_path) == ["changes"]


def test_changes_go_on_through_a_recovery(connect, servers, tmp_path):
    client, random = connect(servers.cluster(workers=1, ps=2, token="")), np.random.default_rng(0)
    with client.strategy.scope():
        model = click_model(capacity=5000)
    trainer, publisher = Trainer(model, client), Publisher(model, tmp_path / "models", every=1)
    trainer.fit(*clicks(random), batch_size=100, verbose=0)
    client.checkpoint(tmp_path / "checkpoints", model=model).save()
    served, saved = tf.saved_model.load(publisher.publish()), model(EVERY_ID).numpy()
    trainer.fit(*clicks(random), batch_size=100, verbose=0)  # whose ids the recovery takes away
    served.apply_changes(publisher.publish())
    servers.restart("ps", 1, token="")
    with pytest.raises(psclient.ParameterServerFailureError):
        publisher.publish()
    client.recover()
    served.apply_changes(publisher.publish())
    np.testing.assert_allclose(served.serve(EVERY_ID), saved, atol=2e-6)

    restarts = [lambda: servers.restart("ps", 0, token="")]
    once = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch == 5 and restarts and restarts.pop()()
    )
    trainer.fit(*clicks(random, 4000), batch_size=100, verbose=0, callbacks=[publisher, once])
    assert client._internals.checkpoints.recoveries == 2
    assert_serves(loaded_from(tmp_path / "models"), model)


def test_a_model_on_plain_servers_is_published(connect, servers, tmp_path):
    with connect(servers.cluster(workers=1)).strategy.scope():
        model = one_table(layer := keras.layers.Embedding(5000, 4))
    served = tf.saved_model.load((publisher := Publisher(model, tmp_path)).publish())
    table(layer).set([9], [[1, 2, 3, 4]])
    served.apply_changes(change := publisher.publish())
    assert_serves(served, model, np.arange(5000))
    assert size_of(change) < 1000 and served.serve([9]).numpy().tolist() == [[1, 2, 3, 4]]
