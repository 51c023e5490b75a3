"""Each released format of checkpoint opens whole, and plain TensorFlow reads the newest."""

import contextlib
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.checkpoints import manifest
from psclient.tests.checkpoints import dynamic_sample as dynamic
from psclient.tests.checkpoints import layered_sample as layered
from psclient.tests.checkpoints.click_models import Listed, batch, functional, scramble, state_of
from psclient.tests.models import keras_is_before, partitioner
from psclient.tests.support import run_python

SAMPLES = Path(__file__).parent / "samples"
NEWEST = SAMPLES / f"format-{manifest.FORMAT_VERSION}-keras"
FORMATS = pytest.mark.parametrize("sample", [f"format-{n}-keras" for n in (1, 2, 3)])
pytestmark = [
    pytest.mark.shared_client,
    pytest.mark.filterwarnings("error::UserWarning:psclient.checkpoints"),
]


def expected_in(sample):
    values = np.load(SAMPLES / sample / "expected.npz")
    kinds = [[name for name in values if name.startswith(k)] for k in ("weight", "optimizer")]
    return [values[name] for names in kinds for name in names]


@FORMATS
@pytest.mark.parametrize("parts", [1, 3])
def test_a_sample_opens_whole_and_its_epoch_goes_on(solo, tmp_path, sample, parts):
    client = solo(variable_partitioner=partitioner(parts))
    with client.strategy.scope():
        model = functional({"ad": 12, "user": 4}, "adam")
    arrays = {"ad": np.arange(48) % 12, "user": np.arange(48) % 4}, np.ones(48, "float32")
    data = psclient.ShardedDataset.from_arrays(arrays, 4, shard_size=12)
    directory = shutil.copytree(SAMPLES / sample, tmp_path / "copy", copy_function=shutil.copyfile)
    assert client.checkpoint(directory, model=model, data=data).restore()
    np.testing.assert_equal(state_of(model), expected_in(sample))
    assert model.optimizer.iterations.numpy() == 5
    psclient.keras.Trainer(model, client).fit(data, verbose=0)
    assert model.optimizer.iterations.numpy() == 12


@FORMATS
def test_a_sample_gives_a_warm_start_to_tables_that_have_grown(client, sample):
    with client.strategy.scope():
        model = functional({"ad": 20, "user": 6}, "adam")
    report = client.warm_start(SAMPLES / sample, model=model)
    assert not report.not_found
    for ours, saved in zip(state_of(model), expected_in(sample), strict=True):
        np.testing.assert_equal(ours[: len(saved)] if saved.ndim else ours, saved)


def test_format_1_guesses_no_table_that_it_has_no_name_for(client):
    with client.strategy.scope():
        wider = functional({"geo": 12, "ad": 12, "user": 4}, "adam")
    before = wider.get_weights()
    with pytest.raises(ValueError, match="no name tells .* save it again"):
        client.warm_start(SAMPLES / "format-1-keras", model=wider)
    np.testing.assert_equal(wider.get_weights(), before)


def test_format_1_never_swaps_tables_that_it_has_names_for(client, tmp_path):
    with client.strategy.scope():
        first, swapped, other = (
            functional(dict.fromkeys(features, 8))
            for features in (["ad", "user"], ["user", "ad"], ["ad", "geo"])
        )
    tf.train.CheckpointManager(tf.train.Checkpoint(model=first), tmp_path, 1).save()
    assert client.checkpoint(tmp_path, model=swapped).restore()
    np.testing.assert_equal(swapped.get_weights()[:2], first.get_weights()[1::-1])
    with pytest.raises(ValueError, match="no value for model/emb_geo"):
        client.checkpoint(tmp_path, model=other).restore()


@pytest.mark.parametrize("method", ["restore", "warm_start"])
def test_format_1_gives_back_tables_that_it_knew_only_through_the_optimizer(
    client, tmp_path, method
):
    with client.strategy.scope():
        first, second = (Listed(["ad", "user"], name=None) for _ in range(2))
        first(batch("ad", "user")), second(batch("ad", "user"))
        scramble(first)
    second.optimizer.learning_rate.assign(first.optimizer.learning_rate)
    tf.train.CheckpointManager(tf.train.Checkpoint(model=first), tmp_path, 1).save()
    if method == "restore":
        assert client.checkpoint(tmp_path, model=second).restore()
    else:
        client.warm_start(tmp_path, model=second)
    np.testing.assert_equal(state_of(second), state_of(first))


@pytest.fixture
def copy(tmp_path):
    """A copy of the sample that has preprocessing layers."""
    sample = SAMPLES / "format-2-layers"
    return shutil.copytree(sample, tmp_path / "copy", copy_function=shutil.copyfile)


@pytest.mark.parametrize("method", ["restore", "warm_start"])
def test_format_2_with_no_notes_predicts_what_it_did(client, copy, method):
    with client.strategy.scope():
        model = layered.build_model(tables=(12, 7))
    if method == "restore":
        assert client.checkpoint(copy / "saved", model=model).restore()
    else:
        with pytest.raises(ValueError, match="model/word_table/embeddings .* save it again"):
            client.warm_start(copy / "saved", model=model)
        with client.strategy.scope():
            earlier = layered.build_model()
        checkpointer = client.checkpoint(copy / "saved", model=earlier)
        assert checkpointer.restore() and checkpointer.save()
        client.warm_start(copy / "saved", model=model)
    np.testing.assert_allclose(
        model(layered.INPUTS), np.load(copy / "expected.npz")["predictions"], 1e-5
    )
    assert model.optimizer.iterations.numpy() == np.load(copy / "expected.npz")["steps"] == 4


def test_format_2_with_no_notes_refuses_ids_that_have_surely_changed(client, copy):
    with client.strategy.scope():
        models = {"hashed": layered.build_model(bins=9), "word_table": layered.build_model(words=6)}
    for name, model in models.items():
        with pytest.raises(ValueError, match=f"model/{name}/embeddings cannot be carried over"):
            client.warm_start(copy / "saved", model=model)


@pytest.mark.parametrize("kind", ["one hot", "beside", "hashed beside", "given"])
def test_with_no_notes_only_ids_that_cannot_have_changed_are_carried_over(client, tmp_path, kind):
    def make(ids):
        lookup = keras.layers.IntegerLookup(
            vocabulary=[1, 2] if kind == "given" else None,
            output_mode="one_hot" if kind == "one hot" else "int",
        )
        if kind != "given":
            lookup.adapt(np.array(ids))
        source = keras.Input((1,), dtype="int64")
        rows = 3 + ids[0] if kind == "hashed beside" else 3
        if kind == "one hot":
            return {"model": keras.Sequential([source, lookup, keras.layers.Dense(1)])}
        model = keras.Sequential([source, keras.layers.Embedding(rows, 2, name="table")])
        encoder = keras.layers.Hashing(rows) if kind == "hashed beside" else lookup
        return {"model": model, "encoder": encoder}

    monday, tuesday = make([1, 1, 2]), make([2, 2, 1])
    tf.train.CheckpointManager(tf.train.Checkpoint(model=monday["model"]), tmp_path, 1).save()
    if kind == "given":
        client.warm_start(tmp_path, **tuesday)
        np.testing.assert_equal(tuesday["model"].get_weights(), monday["model"].get_weights())
    else:
        with pytest.raises(ValueError, match="bins of" if "hashed" in kind else "save it again"):
            client.warm_start(tmp_path, **tuesday)


def test_a_backup_in_the_files_of_keras_is_resumed_with_its_position(solo, copy):
    client, data, first = solo(), layered.dataset(), []
    with client.strategy.scope():
        model = layered.build_model()
    callbacks = [
        keras.callbacks.BackupAndRestore(copy / "backup"),
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: first.append(model(layered.INPUTS))
        ),
    ]
    trainer = psclient.keras.Trainer(model, client)
    with pytest.warns(UserWarning, match="ended after 2 batches"):
        history = trainer.fit(data, steps_per_epoch=4, epochs=2, callbacks=callbacks, verbose=0)
    np.testing.assert_allclose(first[0], np.load(copy / "expected.npz")["predictions"], 1e-5)
    assert history.epoch == [1] and not (copy / "backup").exists()


@pytest.mark.parametrize(
    ("number", "way"),
    [(2, "restore"), (2, "one ps"), (2, "file"), (2, "local file"), (3, "one ps")],
)
def test_a_dynamic_table_opens_whole_and_trains_on_as_it_did(
    connect, cluster, tmp_path, number, way
):
    if "file" in way and keras_is_before("3.16"):
        pytest.skip("Keras cannot open the file of a later Keras.")
    sample = SAMPLES / f"format-{number}-dynamic"
    expected, ps = np.load(sample / "expected.npz"), [*cluster.spec["ps"].values()]
    client = connect({"worker": [cluster.spec["worker"][0]], "ps": ps[: 1 + (way != "one ps")]})
    with contextlib.nullcontext() if way == "local file" else client.strategy.scope():
        is_file = "file" in way
        model = (
            keras.saving.load_model(sample / "model.keras") if is_file else dynamic.build_model()
        )
    if not is_file:
        copy = shutil.copytree(sample / "saved", tmp_path / "copy", copy_function=shutil.copyfile)
        assert client.checkpoint(copy, model=model).restore()
    assert model.layers[0].size() == expected["size"]
    np.testing.assert_allclose(model(dynamic.ASKED), expected["saved"], 1e-6)
    model.run_eagerly = way == "local file"
    dynamic.train_on(model.fit if model.run_eagerly else psclient.keras.Trainer(model, client).fit)
    np.testing.assert_allclose(model(dynamic.ASKED), expected["later"], 1e-5, 1e-6)


def test_plain_tensorflow_reads_the_newest_format():
    plain = """
import sys, keras, numpy as np, tensorflow as tf
inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("ad", "user")}
rows = [keras.layers.Embedding(n, 2)(x) for n, x in zip((12, 4), inputs.values())]
model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Add()(rows)))
model.compile("adam", "mse")
model.optimizer.build(model.trainable_variables)
status = tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(sys.argv[1]))
status.assert_existing_objects_matched().expect_partial()
expected = np.load(sys.argv[1] + "/expected.npz")
for kind, variables in ("weight", model.weights), ("optimizer", model.optimizer.variables):
    for number, variable in enumerate(variables):
        np.testing.assert_equal(variable.numpy(), expected[f"{kind}_{number}"])
assert "psclient" not in sys.modules
"""
    run_python(plain, NEWEST)


def test_a_later_format_is_refused_by_name():
    later = json.dumps({"version": manifest.FORMAT_VERSION + 1}).encode()
    with pytest.raises(ValueError, match="ckpt-1 has format 4, which needs a newer psclient"):
        manifest.decode(later, "ckpt-1")
