"""A `ShardedDataset` with `steps_per_epoch`, `validation_steps` and `steps`."""

import itertools
import warnings

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from psclient import ShardedDataset
from psclient.data.epochs.batch_limits import BatchBudget, FirstBatches
from psclient.tests.keras.model_pairs import (
    Hooks,
    X,
    Y,
    assert_close,
    dense,
    model_pair,
    on_cluster,
)
from psclient.tests.keras.test_evaluate import Worst
from psclient.tests.support import counter, in_background, until, worker_index


class Counting(keras.Model):
    """Counts how often it has trained on each number. Its logs have the batch's number."""

    def __init__(self, count):
        super().__init__()
        self.seen = self.add_weight(shape=(count,), initializer="zeros", trainable=False)
        self.compile("sgd")

    def call(self, number):
        return number

    def train_step(self, number):
        self.seen.assign_add(tf.one_hot(number[0], self.seen.shape[0]))
        return {"number": number[0], "worker": worker_index()}

    def test_step(self, number):
        return {"number": number[0]}


def numbers(sizes, pipeline=lambda dataset: dataset, **order):
    """The numbers from 0 in batches of one, in shards of these sizes."""
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return ShardedDataset(edges, lambda s: pipeline(tf.data.Dataset.range(*s)).batch(1), **order)


class Epochs(Hooks):
    """Records the numbers that each epoch has trained on, and calls `at_end(epoch)`."""

    def __init__(self, at_end=lambda epoch: None, action=lambda batch: None):
        super().__init__(action)
        self.numbers, self.workers, self._at_end = [], [], at_end

    @property
    def sizes(self):
        return [*map(len, self.numbers)]

    def on_epoch_end(self, epoch, logs):
        self.numbers.append([int(logs["number"]) for logs in self.logs])
        self.workers.append({int(logs["worker"]) for logs in self.logs})
        self.logs.clear()
        self._at_end(epoch)


def fit(trainer, data, steps, epochs, hooks=None, **options):
    hooks = hooks or Epochs()
    trainer.fit(data, steps_per_epoch=steps, epochs=epochs, callbacks=[hooks], verbose=0, **options)
    return hooks


def test_the_weights_and_history_are_those_of_local_keras(solo):
    local, model, trainer = model_pair(solo(), lambda: dense("adam", metrics=["accuracy"]))
    options = {"steps_per_epoch": 4, "epochs": 5, "validation_steps": 3, "verbose": 0}
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)
    with pytest.warns(UserWarning, match="ran out"):
        expected = local.fit(batches, validation_data=batches.take(3).repeat(), **options).history
    data = ShardedDataset.from_arrays((X, Y), 10, shard_size=30)
    with pytest.warns(UserWarning, match="ShardedDataset ended after 2 batches") as caught:
        history = trainer.fit(data, validation_data=data, **options).history
    assert len(caught) == 1 and model.optimizer.iterations.numpy() == 18 and data.epoch == 1
    assert_close(history, expected)
    assert_close(model.get_weights(), local.get_weights())

    rest = tf.data.Dataset.from_tensor_slices((X[80:], Y[80:])).batch(10)
    assert_close(trainer.fit(data, verbose=0).history, local.fit(rest, verbose=0).history)
    assert data.epoch == 2


def test_each_record_is_read_once_a_pass(client):
    model, trainer = on_cluster(client, lambda: Counting(60))
    totals, data = [], numbers([25, 0, 1, 30, 4, 0], shuffle=True)
    hooks = Epochs(lambda _: totals.append((model.seen.numpy().sum(), client.done())))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ShardedDataset")
        fit(trainer, data, 12, 10, hooks)
    assert hooks.sizes == [12] * 10 and totals == [(12 * n, True) for n in range(1, 11)]
    assert sorted(sum(hooks.numbers[:5], [])) == [*range(60)]
    assert np.all(model.seen.numpy() == 2) and data.epoch == 2

    fit(trainer, data, 1, 9, Epochs(lambda epoch: setattr(model, "stop_training", epoch == 2)))
    assert model.seen.numpy().sum() == 123
    fit(trainer, data, 20, 9, Epochs(action=lambda _: setattr(model, "stop_training", True)))
    left = int(180 - model.seen.numpy().sum())
    assert left >= 37 and data.epoch == 2
    assert fit(trainer, data, left, 1).sizes == [left]
    assert np.all(model.seen.numpy() == 3) and data.epoch == 3


def test_shards_stay_open_on_their_workers_until_fit_ends(client, cluster):
    reads, pool = counter(client), 200
    processes = [psutil.Process(cluster.pid("worker", index)) for index in (0, 1)]
    _, trainer = on_cluster(client, lambda: Counting(1))

    def pipeline(dataset):
        def count(number):
            with tf.control_dependencies([reads.assign_add(1)]):
                return tf.identity(number)

        options = tf.data.Options()
        options.threading.private_threadpool_size = pool  # which shows as so many more threads
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        return dataset.map(count).with_options(options)

    def open_shards():
        return [round((p.num_threads() - n) / pool) for p, n in zip(processes, before, strict=True)]

    def pause(epoch):
        paused.append((reads.numpy(), open_shards()))
        if epoch == 5:
            raise KeyError

    before, paused = [process.num_threads() for process in processes], []
    data, hooks = numbers([10**9] * 6, pipeline), Epochs(pause)
    with pytest.raises(KeyError):
        fit(trainer, data, 100, 9, hooks, validation_data=numbers([2, 2]))
    assert [count for count, _ in paused] == [100, 200, 300, 400, 500, 600]
    assert paused[-1][1] == [1, 1] and hooks.workers[-1] == {0, 1}
    assert until(lambda: open_shards() == [0, 0])


def test_a_stalled_worker_holds_back_one_batch(client):
    opened = counter(client)

    class Stalling(Counting):
        def train_step(self, number):
            (waited,) = tf.while_loop(
                lambda _: (number[0] == 0) & (opened == 0), lambda zero: [zero], [number * 0]
            )
            return super().train_step(number + waited)

    model, trainer = on_cluster(client, lambda: Stalling(200))
    fitting = in_background(fit, trainer, numbers([100, 100]), 40, 1)
    until(lambda: model.seen.numpy().sum() == 39)
    assert not fitting.done()
    opened.assign(1)
    assert sorted(fitting.result(60).numbers[0]) == [0, *range(100, 139)]


def test_a_restored_position_replaces_the_open_shards(solo, tmp_path):
    client = solo()
    model, trainer = on_cluster(client, lambda: Counting(20))
    data = numbers([20])
    checkpointer = client.checkpoint(tmp_path, model=model, data=data)
    actions = {0: checkpointer.save, 1: checkpointer.restore}
    hooks = fit(trainer, data, 3, 3, Epochs(lambda epoch: actions.get(epoch, bool)()))
    assert hooks.numbers == [[0, 1, 2], [3, 4, 5], [3, 4, 5]]
    restarted = numbers([20])
    client.checkpoint(tmp_path, model=model, data=restarted).restore()
    assert fit(trainer, restarted, 4, 1).numbers == [[3, 4, 5, 6]]


@pytest.mark.parametrize("save_freq", ["epoch", 4])
def test_a_backup_has_the_position_that_belongs_to_its_weights(solo, tmp_path, save_freq):
    client = solo()

    def job(data, hooks):
        model, trainer = on_cluster(client, lambda: Counting(40))
        model.build((1,))
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq), hooks]
        trainer.fit(data, steps_per_epoch=5, epochs=4, callbacks=callbacks, verbose=0)
        return model.seen.numpy().tolist()

    with pytest.raises(ZeroDivisionError):
        job(numbers([7, 33]), Epochs(lambda epoch: 1 / (epoch - 1)))
    with pytest.raises(ValueError, match="backup in .* cannot be used.*skip or repeat"):
        job(numbers([20, 10, 10]), Epochs())
    seen = job(numbers([7, 33]), hooks := Epochs())
    count = hooks.numbers[-1][-1] + 1
    assert seen == [1] * count + [0] * (40 - count)
    assert count == 20
    assert not (tmp_path / "backup").exists()


def test_a_restored_backup_starts_a_whole_epoch_again(solo, tmp_path):
    model, trainer = on_cluster(solo(), lambda: Counting(400))
    model.build((1,))
    data, backup = numbers([20] * 20), keras.callbacks.BackupAndRestore(tmp_path)
    stop = Hooks(lambda batch: 1 / (batch - 3 if model.history.epoch else 1))
    with pytest.raises(ZeroDivisionError):
        trainer.fit(data, epochs=2, callbacks=[backup, stop], verbose=0)
    trainer.fit(data, epochs=2, callbacks=[backup], verbose=0)
    assert model.seen.numpy().tolist() == [2] * 400


def test_a_position_saved_after_the_last_epoch_of_a_pass_fits_new_data(solo):
    _, trainer = on_cluster(solo(), lambda: Counting(9))
    data, saved = numbers([2, 4]), []
    fit(trainer, data, 3, 2, Epochs(lambda _: saved.append(data.serialize())))
    (tomorrow := numbers([3, 3, 3])).deserialize(saved[-1])
    assert fit(trainer, tomorrow, 4, 1).numbers == [[0, 1, 2, 3]] and tomorrow.epoch == 1


def test_workers_leave_and_join_between_epochs(client, cluster):
    model, trainer = on_cluster(client, lambda: Counting(120))
    changes = {
        0: lambda: client.remove_worker(1),
        1: lambda: (client.add_worker(cluster.spec["worker"][1]), client.remove_worker(0)),
    }
    hooks = fit(trainer, numbers([30] * 4), 40, 3, Epochs(lambda e: changes.get(e, bool)()))
    assert hooks.sizes == [40] * 3 and hooks.workers[1:] == [{0}, {1}]
    assert np.all(model.seen.numpy() == 1)


def test_a_bad_batch_after_the_last_epoch_is_left_for_the_next_fit(solo):
    def check(number):
        with tf.control_dependencies([tf.debugging.assert_less(number, np.int64(4))]):
            return tf.identity(number)

    _, trainer = on_cluster(solo(), lambda: Counting(9))
    data = numbers([9], lambda dataset: dataset.map(check))
    assert fit(trainer, data, 2, 2).numbers == [[0, 1], [2, 3]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="At batch 4 of shard 0"):
        fit(trainer, data, 2, 2)


def test_evaluate_and_predict_use_the_first_batches(client):
    _, trainer = on_cluster(client, lambda: Counting(1))
    data = numbers([0, 2, 1, 40, 0, 30, 5], shuffle=True)
    for steps in (1, 3, 20, 50, 78):
        assert trainer.predict(data, steps=steps, verbose=0).tolist() == [*range(steps)]
    with pytest.warns(UserWarning, match="has only 78 batches, but steps is 99"):
        assert len(trainer.predict(data, steps=99, verbose=0)) == 78
    assert trainer.predict(numbers([2] + [10**12] * 3), steps=4, verbose=0).tolist() == [0, 1, 2, 3]

    sharded = ShardedDataset.from_arrays((X, Y), 4, shard_size=12, shuffle=True)
    for make in (dense, lambda: dense(metrics=[Worst()])):
        local, _, trainer = model_pair(client, make, eager=True)
        expected = local.evaluate(X[:44], Y[:44], 4, verbose=0)
        assert_close(trainer.evaluate(sharded, steps=11, verbose=0), expected)


@pytest.mark.slow
def test_epochs_stay_exact_as_workers_are_killed_and_frozen(servers, connect):
    client = connect(servers.cluster(workers=3))
    model, trainer = on_cluster(client, lambda: Counting(4500))
    faults = {
        (0, 50): lambda: servers.kill("worker", 0),
        (1, 50): lambda: servers.freeze("worker", 1),
    }
    hooks = Epochs(action=lambda batch: faults.get((len(hooks.numbers), batch), bool)())
    data = numbers([750] * 6)
    assert fit(trainer, data, 1500, 3, hooks).sizes == [1500] * 3
    assert sorted(sum(hooks.numbers, [])) == [*range(4500)] and data.epoch == 1
    assert hooks.workers[-1] == {2} and model.seen.numpy().min() == 1


@pytest.mark.slow
def test_a_long_pass_goes_on_after_a_ps_restart(servers, connect, tmp_path):
    client = connect(servers.cluster(workers=1))
    local, model, trainer = model_pair(client, lambda: dense("adam"))
    data = ShardedDataset.from_arrays((X, Y), 1, shard_size=30)
    client.checkpoint(tmp_path, every=7, model=model, data=data)
    restarts = []

    def restart(batch):
        if model.history.epoch == [0] and batch == 10 and not restarts:
            restarts.append(servers.restart("ps", 0))

    options = {"steps_per_epoch": 50, "epochs": 2, "verbose": 0}
    callbacks = [Hooks(restart), keras.callbacks.BackupAndRestore(tmp_path / "backup")]
    history = trainer.fit(data, callbacks=callbacks, **options).history
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(1)
    assert_close(history, local.fit(batches, **options).history)
    assert_close(model.get_weights(), local.get_weights())
    assert restarts and model.optimizer.iterations.numpy() == 100 and data.epoch == 1


def test_a_budget_is_shared_evenly_and_takes_back_what_did_not_run():
    budget = BatchBudget(10)
    budget.share_among(3)
    assert [budget.reserve(shard, 99, 99) for shard in range(4)] == [4, 4, 2, 0]
    budget.settle(0, 4, 0, finished=False)
    budget.settle(1, 4, 4, finished=False)
    assert (budget.reserve(1, 99, 1), budget.reserve(0, 99, 99), budget.used) == (1, 2, 4)


def test_only_the_shards_that_seem_needed_for_the_first_batches_are_queued():
    limit = FirstBatches(25)
    limit.note_shard()
    assert not limit.wants_shard()
    limit.settle(0, 25, 10, finished=True)
    for _ in range(2):
        assert limit.wants_shard()
        limit.note_shard()
    assert not limit.wants_shard()
    limit.settle(1, 15, 12, finished=False)
    assert [limit.reserve(shard, 99, 1) for shard in (1, 2)] == [3, 3]
