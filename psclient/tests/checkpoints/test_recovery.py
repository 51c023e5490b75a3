"""Recovery with several directories, threads and clients, and from damaged checkpoints."""

import os
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.keras.model_pairs import X, Y, assert_close, dense
from psclient.tests.support import LIMIT, counter, in_background


@pytest.mark.slow
def test_each_variable_gets_its_newest_whole_saved_value(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=1))
    both, only_best = counter(client), counter(client)
    latest = client.checkpoint(tmp_path / "latest", both=both)
    best = client.checkpoint(tmp_path / "best", both=both, only_best=only_best)

    def save(checkpointer, value):
        both.assign(value), only_best.assign(value)
        return checkpointer.save()

    def recovered():
        servers.restart("ps", 0)
        client.recover()
        return both.numpy(), only_best.numpy()

    save(best, 1), save(latest, 2)
    assert recovered() == (2, 1)
    path = save(best, 3)
    assert recovered() == (3, 3)
    os.remove(f"{path}.index")
    with pytest.warns(UserWarning, match="ckpt-2.index is missing"):
        assert recovered() == (2, 1)

    os.rename(tmp_path / "latest/ckpt-1.index", tmp_path / "aside")
    with pytest.raises(tf.errors.DataLossError, match="latest/ckpt-1.index is missing"):
        recovered()
    os.rename(tmp_path / "aside", tmp_path / "latest/ckpt-1.index")
    with pytest.warns(UserWarning):
        client.recover()
    assert client.schedule(tf.function(lambda: both + only_best)).fetch(LIMIT) == 3


def test_threads_that_recover_from_one_failure_roll_back_once(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=1))
    count = counter(client)
    step, together = tf.function(lambda: count.assign_add(1)), threading.Barrier(3)
    client.checkpoint(tmp_path, count=count).save()

    def recover_and_step():
        together.wait(LIMIT)
        client.recover()
        client.schedule(step).fetch(LIMIT)

    for _ in range(2):
        servers.restart("ps", 0)
        for thread in [in_background(recover_and_step) for _ in range(3)]:
            thread.result(LIMIT)
        client.recover()  # a thread that comes late
        assert count.numpy() == 3


def test_a_second_client_recovers_what_the_first_made(connect, servers, tmp_path):
    spec = servers.cluster(workers=1)
    with connect(spec) as first:
        saved, unsaved = counter(first), counter(first)
    step = tf.function(lambda: saved.assign_add(1) + unsaved.assign_add(10))
    client = connect(spec)
    assert client.schedule(step).fetch(LIMIT) == 11
    client.checkpoint(tmp_path, saved=saved).save()
    servers.restart("ps", 0)
    client.recover()
    assert client.schedule(step).fetch(LIMIT) == 22


def test_a_rollback_past_a_damaged_checkpoint_keeps_history_right(connect, servers, tmp_path):
    def make():
        keras.utils.set_random_seed(1)
        return dense("adam")

    class Disturbs(keras.callbacks.Callback):
        armed = False

        def on_epoch_end(self, epoch, logs):
            if epoch in (0, 3):
                logs[f"only_in_{epoch}"] = 1.0

        def on_epoch_begin(self, epoch, logs):
            if epoch == 4 and self.armed:
                self.armed = False
                client.join()
                os.remove(f"{tf.train.latest_checkpoint(tmp_path)}.index")
                servers.restart("ps", 0)

    def fit(method):
        options = {"validation_data": (X, Y), "validation_freq": 2, "shuffle": False, "verbose": 0}
        return method(X[:8], Y[:8], 4, epochs=5, callbacks=[disturbs], **options)

    client, disturbs, local = connect(servers.cluster(workers=1)), Disturbs(), make()
    local.run_eagerly = True
    expected = fit(local.fit)
    with client.strategy.scope():
        model = make()
    client.checkpoint(tmp_path, every=5, model=model)
    disturbs.armed = True
    with pytest.warns(UserWarning, match="Using the older checkpoint"):
        history = fit(psclient.keras.Trainer(model, client).fit)
    assert history.epoch == expected.epoch
    assert_close(history.history, expected.history)
    assert_close(model.get_weights(), local.get_weights())
    assert np.equal(model.optimizer.iterations.numpy(), 10)
