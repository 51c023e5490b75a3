"""Datasets that live in the client: those that a step reads, and those older than the client."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.support import LIMIT, run_python

pytestmark = pytest.mark.shared_client
Dataset = tf.data.Dataset


def by_reduce(rows, scale):
    return rows.map(lambda row: row * scale).reduce(0.0, lambda a, row: a + tf.reduce_sum(row))


def by_loop(rows, scale):
    total = 0.0
    for row in rows:
        total += tf.reduce_sum(row) * scale
    return total


def by_iterator(rows, scale):
    batches = iter(rows)
    return (tf.reduce_sum(next(batches)) + tf.reduce_sum(next(batches))) * scale


def in_a_branch(rows, scale):
    return tf.cond(scale > 0, lambda: by_reduce(rows, scale), lambda: 0.0)


@pytest.mark.parametrize("total", [by_reduce, by_loop, by_iterator, in_a_branch])
def test_a_step_reads_a_dataset_that_was_made_in_the_client(client, total):
    with client.strategy.scope():
        table = tf.Variable(tf.ones([4, 2]))
    rows = Dataset.range(4).batch(2).map(lambda ids: tf.gather(table, ids))
    step = tf.function(lambda scale: total(rows, scale))
    assert client.schedule(step, (np.float32(2),)).fetch(LIMIT) == 16
    table.assign_add(tf.ones([4, 2]))
    assert client.schedule(step, (np.float32(1),)).fetch(LIMIT) == 16
    data = psclient.ShardedDataset.from_arrays(np.float32([1, 2, 3]), 1, shard_size=3)
    assert client.run_epoch(lambda batch: total(rows, batch[0]), data).total == 96


def test_a_dataset_is_an_argument(client):
    made = client.schedule(tf.function(lambda: Dataset.from_tensor_slices([1.0, 2.0])))
    given = made, Dataset.from_tensor_slices([1.0, 2.0])
    step = tf.function(by_reduce)
    assert client.fetch([client.schedule(step, (rows, 2.0)) for rows in given]) == [6, 6]


@pytest.mark.filterwarnings("ignore:This dataset holds a py_function")
def test_a_generator_dataset_can_be_dropped(client):
    def ones():
        return Dataset.from_generator(
            lambda: [1] * 99, output_signature=tf.TensorSpec([], tf.int64)
        )

    for _ in range(4):
        batches = iter(client.create_per_worker_dataset(ones))
        step = tf.function(lambda batches: next(batches), autograph=False)
        assert sum(client.fetch([client.schedule(step, (batches,)) for _ in range(20)])) == 20
        del batches, step
        gc.collect(1)


OLDER_THAN_THE_CLIENT = """
import keras, psclient, pytest, tensorflow as tf

data = tf.data.Dataset.from_tensor_slices((tf.ones([8, 2]), tf.ones([8]))).batch(4)
constant, variable = tf.constant(2), tf.Variable(1.0)
scaled = data.map(lambda x, y: (x * variable, y))
branch = tf.function(lambda x: tf.cond(x > 0, lambda: 2 * x, lambda: x), autograph=False)
traced = branch.get_concrete_function(tf.TensorSpec([]))
with psclient.Client(on_error="continue") as client:
    assert client.schedule(traced, (tf.constant(2.0),)).fetch() == 4
    count = tf.function(lambda: data.reduce(0, lambda n, _: n + constant), autograph=False)
    assert client.schedule(count).fetch() == 4
    with pytest.raises(ValueError, match="made before the Client"):
        client.schedule(tf.function(lambda: variable + 1, autograph=False)).fetch()
    with client.strategy.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    trainer = psclient.keras.Trainer(model, client)
    trainer.fit(data, verbose=0)
    assert model.optimizer.iterations.numpy() == 2
    with pytest.raises(ValueError, match="made before the Client"):
        trainer.fit(scaled, verbose=0)
"""


@pytest.mark.slow
def test_what_was_made_before_the_client_works_or_says_what_to_do():
    run_python(OLDER_THAN_THE_CLIENT)
