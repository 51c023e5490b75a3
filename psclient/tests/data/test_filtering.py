"""`ShardedDataset.filter`, batches with no rows, and epochs that another step has begun."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.data.sharded import dataset_internals
from psclient.tests.records import spans
from psclient.tests.support import counter

pytestmark = pytest.mark.shared_client


def test_filter_gives_full_batches_of_dense_ragged_and_sparse_rows(client):
    def parts(n):
        return {"n": n, "list": tf.ragged.range(n % 3)}, tf.sparse.from_dense(n[:, None])

    data = ShardedDataset.from_arrays(np.arange(100), 8, shard_size=100).map(parts)
    data = data.filter(lambda row, _: (row["n"] % 2 == 1) & (row["n"] > 40))
    assert [len(row["n"]) for row, _ in data] == [8, 8, 8, 6]
    for (row, sparse), start in zip(data, range(41, 100, 16), strict=True):
        kept = [*range(start, 100, 2)][:8]
        assert row["n"].numpy().tolist() == sparse.values.numpy().tolist() == kept
        assert row["list"].to_list() == [[*range(n % 3)] for n in kept]
    assert client.run_epoch(lambda row, _: tf.size(row["n"]), data) == psclient.EpochResult(4, 30)


def test_filter_finds_the_batch_size_of_a_users_reader():
    def read(count):
        yield from np.arange(count).reshape(-1, 4)

    generated = ShardedDataset.from_generator([20], read, tf.TensorSpec([4], tf.int64))
    for data in (spans([20]), generated):
        assert [len(batch) for batch in data.filter(lambda n: n % 2 == 0)] == [4, 4, 2]
    assert not [*spans([20]).filter(lambda n: n < 0)]


def test_filter_needs_a_boolean_for_each_row():
    for data, error, message in [
        (spans([8]).filter(lambda n: n), ValueError, "a boolean for each row"),
        (spans([8]).filter(lambda n: n[0] > 0), ValueError, "a boolean for each row"),
        (spans([8]).filter(lambda n: n[1:] > 0), tf.errors.OpError, "one boolean for each row"),
        (spans([8]).map(tf.size).filter(lambda n: n > 0), ValueError, "needs rows in each part"),
    ]:
        with pytest.raises(error, match=message):
            list(data)


def make_trainer(client):
    with client.strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
        model.compile("sgd", "mse")
    return model, psclient.keras.Trainer(model, client)


def test_a_trainer_skips_empty_batches_from_every_source(client, caplog):
    def masked(n):
        kept = tf.cast(n[n % 8 < 4], tf.float32)[:, None]
        return kept, kept

    def dataset():
        return tf.data.Dataset.range(40).batch(4).map(masked)

    model, trainer = make_trainer(client)
    sharded, steps = spans([40]).map(masked), {"steps_per_epoch": 3, "epochs": 2}
    with pytest.warns(UserWarning, match="ended after 2 batches"):
        trainer.fit(sharded, verbose=0, **steps)
    assert model.optimizer.iterations.numpy() == 5
    trainer.fit(dataset(), verbose=0)
    trainer.fit(dataset, verbose=0, **steps)
    assert model.optimizer.iterations.numpy() == 16
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert np.isfinite(trainer.evaluate(sharded, verbose=0))
    assert "AutoGraph" not in caplog.text


def test_run_epoch_refuses_an_epoch_that_fit_has_begun(client):
    data = ShardedDataset.from_arrays((np.ones((40, 1)),) * 2, 4)
    make_trainer(client)[1].fit(data, steps_per_epoch=3, verbose=0)
    position = data.serialize()
    with pytest.raises(ValueError, match="fit has read a part of this ShardedDataset's epoch"):
        client.run_epoch(lambda x, y: tf.size(y), data)
    assert data.serialize() == position


@pytest.mark.parametrize("factor", [1, 100, 0.5])
def test_run_epoch_counts_only_the_batches_of_its_own_step(solo, recwarn, factor):
    def step_with(factor):
        return lambda batch: tf.cast(tf.size(batch), tf.constant(factor).dtype) * factor

    def stop(progress):
        if progress.batches:
            raise KeyboardInterrupt

    client, data = solo(), spans([200] * 4)
    with client._queue.barrier.limit(10), pytest.raises(KeyboardInterrupt):
        client.run_epoch(step_with(1), data, progress=stop)
    result = client.run_epoch(step_with(factor), data)
    assert result.total == 4 * factor * result.batches
    warned = any("begun by another step" in str(each.message) for each in recwarn)
    assert (result.batches < 200) == warned == (factor != 1)


def test_the_same_step_on_another_variable_is_another_step(solo):
    def step_on(variable):
        return lambda batch: tf.size(batch, tf.int64) + variable

    def stop(progress):
        if progress.batches:
            raise KeyboardInterrupt

    client, data = solo(), spans([400])
    with client._queue.barrier.limit(10), pytest.raises(KeyboardInterrupt):
        client.run_epoch(step_on(counter(client)), data, progress=stop)
    with pytest.warns(UserWarning, match="begun by another step"):
        assert client.run_epoch(step_on(counter(client)), data).batches < 100


def test_a_filter_does_not_hide_another_batch_size():
    def dataset(size):
        data = ShardedDataset([90], lambda n: tf.data.Dataset.range(n).batch(size))
        return data.filter(lambda n: n > 3)

    dataset_internals(data := dataset(10)).epoch_state.positions.acknowledge(0, 2, finished=False)
    with pytest.raises(ValueError, match="batch size was 10, and is now 40"):
        dataset(40).deserialize(data.serialize())
