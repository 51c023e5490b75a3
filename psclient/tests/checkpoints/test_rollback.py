"""A recovery takes everything back to one moment: saved state, unsaved state and the data."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.keras.test_dynamic_cluster import adagrad, counting_job, values
from psclient.tests.models import partitioner
from psclient.tests.support import LIMIT, counter
from psclient.variables import unsaved

Failure = psclient.ParameterServerFailureError


def hash_table(task, **items):
    with tf.device(f"/job:ps/task:{task}"):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1)
    for key, value in items.items():
        table.insert(key, value)
    return table


def look_up(table, *keys):
    return table.lookup(tf.constant(keys)).numpy().tolist()


def test_unsaved_state_gets_its_earlier_value_or_its_initial_one(connect, servers, tmp_path):
    spec = servers.cluster(workers=1, ps=2, token="")
    client = connect(spec, variable_partitioner=partitioner(2))
    kept, ramp = counter(client), np.arange(100_000.0)
    with client.strategy.scope():
        old, model = tf.Variable(ramp), keras.Sequential([keras.Input((4,))])
        model.add(keras.layers.Dense(2))
    dynamic, _, count = counting_job(client, 4096, adagrad)
    count(range(10)).fetch()
    checkpointer, table = client.checkpoint(tmp_path, kept=kept, model=model), hash_table(0, a=1)
    checkpointer.save()
    with client.strategy.scope():
        between = tf.Variable(5)
    between.assign(6)
    checkpointer.save()

    with client.strategy.scope():
        late, pretrained = tf.Variable(-ramp), tf.Variable(0.0)
        optimizer = keras.optimizers.Adagrad(1.0, initial_accumulator_value=3)
        model.add(keras.layers.Dense(1))
    pretrained.assign(8.0)
    late_table, weights = hash_table(0, b=2), model.get_weights()

    @tf.function(autograph=False)
    def step():
        for variable in kept, old, between, late, pretrained:
            variable.assign_add(tf.ones(variable.shape, variable.dtype))
        table.insert("z", 9), late_table.insert("z", 9)
        trained = model.trainable_variables
        client.strategy.run(lambda: optimizer.apply([tf.ones(v.shape) for v in trained], trained))

    for _ in range(2):
        client.schedule(step).fetch(LIMIT)
        count(range(5, 15)).fetch()
        servers.restart("ps", 0, token="")
        client.recover()
        assert (kept.numpy(), between.numpy(), pretrained.numpy()) == (0, 6, 8)
        np.testing.assert_equal([old.numpy(), late.numpy()], [ramp, -ramp])
        np.testing.assert_equal(model.get_weights(), weights)
        assert {n for slot in optimizer._accumulators for n in slot.numpy().flat} == {3}
        assert optimizer.iterations.numpy() == 0
        assert look_up(table, "a", "z") == [1, -1] and look_up(late_table, "b", "z") == [2, -1]
        assert values(dynamic, range(15)) == pytest.approx([1.5] * 10 + [0] * 5)


def test_what_is_too_large_to_copy_is_worked_out_again_or_named(
    connect, servers, tmp_path, monkeypatch
):
    monkeypatch.setattr(unsaved, "MOST_BYTES", 100)
    client = connect(servers.cluster(workers=1, ps=2), variable_partitioner=partitioner(2))
    with client.strategy.scope():
        level, teacher = tf.Variable(tf.fill([99], 2.0)), tf.Variable(tf.range(99), name="teacher")
    table = hash_table(0, a=1, b=2, c=3, d=4)
    client.checkpoint(tmp_path, count=(count := counter(client))).save()
    with client.strategy.scope():
        fresh, loaded = (keras.layers.Embedding(99, 2, name=name) for name in ("fresh", "loaded"))
        fresh.build(), loaded.build()
    loaded.set_weights([np.arange(198.0).reshape(99, 2)])
    initial = fresh.get_weights()
    step = tf.function(
        lambda: (fresh.embeddings.assign(fresh.embeddings * 2), count.assign_add(1))[1]
    )
    client.schedule(step).fetch(LIMIT)
    level.assign(tf.zeros([99]))

    servers.restart("ps", 0)
    with pytest.raises(Failure, match="has MutableHashTable, loaded/embeddings, teacher. The"):
        client.recover()
    del teacher, table, loaded
    client.recover()
    np.testing.assert_equal(fresh.get_weights(), initial)
    assert set(level.numpy()) == {2} and client.schedule(step).fetch(LIMIT) == 1


def test_the_unsaved_slots_of_a_saved_dynamic_table_are_named(client, tmp_path):
    layer, _, count = counting_job(client, 4096, adagrad)
    count(range(10)).fetch()
    client.checkpoint(tmp_path, layer=layer).save()
    with pytest.raises(Failure, match="no checkpoint has .*ads_rows_accumulator"):
        client.recover()


def test_recover_loads_no_checkpoint_of_a_run_that_was_not_restored(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=1))
    client.checkpoint(tmp_path, count=counter(client)).save()
    client.checkpoint(tmp_path, count=counter(client))
    servers.restart("ps", 0)
    with pytest.raises(Failure, match="this run has saved or restored no checkpoint"):
        client.recover()


def test_a_restore_resets_the_slots_that_were_made_after_the_save(solo, tmp_path):
    client = solo()
    with client.strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(adagrad(), "mse")
    checkpointer = client.checkpoint(tmp_path, model=model)
    checkpointer.save()
    with client.strategy.scope():
        model.optimizer.build(model.trainable_variables)
    model.optimizer._accumulators[0].assign([[9.0]])
    assert checkpointer.restore() and model.optimizer._accumulators[0].numpy() == [[3]]


def test_what_is_loaded_after_a_restore_or_by_a_warm_start_is_not_unloaded(client, tmp_path):
    student, assigned, started = (counter(client) for _ in range(3))
    pretrained = client.checkpoint(tmp_path / "pretrained", teacher=tf.Variable(np.int64(9)))
    pretrained.save(), pretrained.close()
    checkpointer = client.checkpoint(tmp_path / "run", student=student)
    checkpointer.save(), checkpointer.restore()
    assigned.assign(7)
    client.schedule(tf.function(lambda: student.assign_add(assigned))).fetch(LIMIT)
    client.warm_start(tmp_path / "pretrained", teacher=started)
    client.recover()
    assert [each.numpy() for each in (student, assigned, started)] == [0, 7, 9]


def test_a_closed_checkpointer_takes_nothing_from_the_moment_of_another(client, tmp_path):
    saved, unsaved_twin, trial = (counter(client) for _ in range(3))
    client.checkpoint(tmp_path / "open", saved=saved).save()
    closed = client.checkpoint(tmp_path / "closed", trial=trial)
    for _ in range(5):
        for each in saved, unsaved_twin, trial:
            each.assign_add(1)
        closed.save()
    closed.close()
    client.recover()
    assert [each.numpy() for each in (saved, unsaved_twin, trial)] == [0, 0, 5]


class Job:
    """Counts how often it has trained on each of 40 numbers, and can stop after some of them."""

    def __init__(self, client):
        self.client, self.limit = client, tf.Variable(0, dtype=tf.int64)
        with client.strategy.scope():
            self.seen = tf.Variable(tf.zeros([40], tf.int64))
        self.data, self.held_out = (
            psclient.ShardedDataset.from_arrays(np.arange(40), 1, shard_size=10) for _ in range(2)
        )

    def train(self, ids):
        with tf.control_dependencies([tf.debugging.assert_less(ids, self.limit)]):
            self.seen.scatter_add(tf.IndexedSlices(tf.ones_like(ids), ids))
        return tf.size(ids)

    def evaluate(self, ids):
        tf.debugging.assert_less(ids, self.limit)
        return tf.reduce_sum(tf.gather(self.seen, ids))

    def run(self, step, data, until=40):
        self.limit.assign(until)
        if until == 40:
            return self.client.run_epoch(step, data)
        with pytest.raises(tf.errors.InvalidArgumentError):
            self.client.run_epoch(step, data)


@pytest.mark.parametrize("data_is", ["in no checkpoint", "saved later", "first read later"])
def test_the_data_goes_back_with_the_weights_that_it_trains(connect, servers, tmp_path, data_is):
    client = connect(servers.cluster(workers=1))
    job = Job(client)
    if data_is != "first read later":
        job.run(job.train, job.data, until=20)
    client.checkpoint(tmp_path / "weights", seen=job.seen).save()
    job.run(job.train, job.data)
    job.run(job.train, job.data, until=10)
    if data_is == "saved later":
        client.checkpoint(tmp_path / "data", data=job.data, other=counter(client)).save()
    job.run(job.evaluate, job.held_out, until=30)
    servers.restart("ps", 0)
    client.recover()
    assert job.data.epoch == 0 and job.run(job.train, job.data).total == 40
    assert job.seen.numpy().tolist() == [1] * 40
    assert job.run(job.evaluate, job.held_out).total == 40
