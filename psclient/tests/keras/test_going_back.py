"""The data that the client reads goes back with the weights, or is refused by name."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.keras import batch_sources
from psclient.keras.pass_reader import PassReader
from psclient.tests.keras.model_pairs import Hooks, on_cluster
from psclient.tests.support import counter
from psclient.tfcompat.keras.fitting import DataAdapter

SPEC = (tf.TensorSpec([1], tf.int64),)


def generator(count=60):
    return ((np.array([number]),) for number in range(count))


def once_only():
    batches = generator()
    return tf.data.Dataset.from_generator(
        lambda: (batch for batch in batches), output_signature=SPEC
    )


def in_order():
    return tf.data.Dataset.range(60).batch(1)


def shuffled():
    return in_order().shuffle(60)


def source_of(client, tmp_path, make, steps=None):
    """A source that was saved after 25 batches and has run 40, with its bookmark and batches."""
    client.checkpoint(tmp_path, count=counter(client))
    limit = "steps_per_epoch", steps
    source = batch_sources.make_source(client, make(), batch_size=None, steps=limit, training=True)
    step = tf.function(lambda batch: tf.nest.flatten(batch)[0][0], autograph=False)
    pauses = (number in (24, 39) for number in itertools.count())
    running = source.run(step, None, pauses)
    first = [value.fetch() for value in itertools.islice(running, 25)]
    bookmark = source.bookmark()
    source.note_save(source.bookmark())
    assert len([*itertools.islice(running, 15)]) == 15
    running.close()
    return source, bookmark, first, lambda: [value.fetch() for value in source.run(step)]


@pytest.mark.parametrize("make", [generator, once_only, shuffled])
def test_the_batches_since_the_checkpoint_are_given_again(client, tmp_path, make):
    source, bookmark, first, rest = source_of(client, tmp_path, make)
    for _ in range(2):
        source.go_back(bookmark)
        assert source.batches_done == 25 and sorted(first + rest()) == [*range(60)]


@pytest.mark.parametrize("make", [in_order, lambda: in_order().repeat(), shuffled])
def test_beyond_what_is_kept_a_dataset_is_read_again(client, tmp_path, monkeypatch, make):
    monkeypatch.setattr(batch_sources, "MOST_KEPT_BYTES", 2000)
    source, bookmark, _, rest = source_of(client, tmp_path, make, None if make is shuffled else 60)
    source.go_back(bookmark)
    assert sorted(rest()) == [*range(0 if make is shuffled else 25, 60)]


@pytest.mark.parametrize("make", [generator, once_only])
def test_beyond_what_is_kept_a_generator_is_refused(client, tmp_path, monkeypatch, make):
    monkeypatch.setattr(batch_sources, "MOST_KEPT_BYTES", 2000)
    source, bookmark, *_ = source_of(client, tmp_path, make)
    with pytest.raises(RuntimeError, match="x is a .*generator.* cannot be read again"):
        source.go_back(bookmark)


def test_a_position_in_shuffled_arrays_counts_in_the_batches_of_keras(client, tmp_path):
    """Earlier releases read Keras's dataset, and saved the digests of its batches."""
    client.checkpoint(tmp_path, count=counter(client))
    x = {name: np.arange(30) + number for number, name in enumerate("abc")}
    theirs = PassReader(iter(DataAdapter(x, batch_size=4, shuffle=True).dataset(7 + 2)), 2, 0)
    batches = [batch["c"].numpy().tolist() for batch in theirs]
    options = {"batch_size": 4, "steps": ("steps", None), "training": True, "shuffle": True}
    source = batch_sources.make_source(client, x, **options)
    place = {"passes": 2, "offset": 3, "batches": 3, "ended": False}
    source.go_back({**place, "seed": 7, "digests": theirs.digests})
    step = tf.function(lambda batch: batch["c"], autograph=False)
    assert [value.fetch().tolist() for value in source.run(step)] == batches[3:]


def test_columns_of_a_dataset_that_differ_in_length_reach_the_step(client):
    def batch(n):
        ids = {name: tf.range(n * times) for times, name in enumerate("abc")}
        return ids, None, tf.RaggedTensor.from_row_lengths(ids["b"], tf.ones([n], tf.int32))

    dataset = tf.data.Dataset.range(4, output_type=tf.int32).map(batch)
    step = tf.function(lambda batch: batch, autograph=False)
    for _ in range(2):
        source = batch_sources.make_source(client, dataset, batch_size=None, steps=("steps", None))
        assert repr([value.get() for value in source.run(step)]) == repr([*dataset][1:])
    assert step.experimental_get_tracing_count() == 1


def test_fit_trains_on_each_batch_of_a_generator_once_through_a_ps_restart(
    connect, servers, tmp_path
):
    def make():
        model = keras.Sequential(
            [keras.Input((), dtype="int64"), keras.layers.Embedding(60, 1, "ones")]
        )
        model.compile(keras.optimizers.SGD(0.25), "mse")
        return model

    client, restarts = connect(servers.cluster(workers=1)), []
    model, trainer = on_cluster(client, make)
    client.checkpoint(tmp_path, every=25, model=model)
    fail = Hooks(lambda n: n == 30 and not restarts and restarts.append(servers.restart("ps", 0)))
    trainer.fit(((ids, np.zeros((1, 1))) for (ids,) in generator()), verbose=0, callbacks=[fail])
    assert restarts and set(model.get_weights()[0].flat) == {0.5}
