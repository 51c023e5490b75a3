"""`BackupAndRestore` goes on from the newest checkpoint of an interrupted fit."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.tests.keras.model_pairs import Hooks, X, Y, assert_close, dense, on_cluster
from psclient.tests.keras.test_long_pass import Counting, numbers
from psclient.tests.support import LIMIT, python

Backup = keras.callbacks.BackupAndRestore


class Interrupt(keras.callbacks.Callback):
    def __init__(self, epoch, batch):
        self._at = epoch, batch

    def on_epoch_begin(self, epoch, logs):
        self._epoch = epoch

    def on_train_batch_end(self, batch, logs):
        if (self._epoch, batch) == self._at:
            raise KeyboardInterrupt


def counting(client, count):
    model, trainer = on_cluster(client, lambda: Counting(count))
    model.build((1,))
    return model, trainer


@pytest.mark.parametrize("kind", ["shuffled arrays", "generator", "endless"])
def test_a_new_job_goes_on_in_the_middle_of_an_epoch(solo, tmp_path, kind):
    client = solo()

    def job(seed, *callbacks):
        model, trainer = counting(client, 20)
        keras.utils.set_random_seed(seed)
        data = {
            "shuffled arrays": {"x": np.arange(20), "batch_size": 1, "epochs": 2},
            "generator": {"x": ((np.array([n % 20]),) for n in range(40))},
            "endless": {"x": tf.data.Dataset.range(20).repeat().batch(1), "epochs": 5},
        }[kind]
        if kind == "endless":
            data["steps_per_epoch"] = 8
        model.train_step = lambda batch, step=model.train_step: step(keras.tree.flatten(batch)[0])
        trainer.fit(**data, verbose=0, callbacks=[Backup(tmp_path / "b", 3), *callbacks])
        return model.seen.numpy().tolist()

    with pytest.raises(KeyboardInterrupt):
        job(1, Interrupt(*((0, 7) if kind == "generator" else (1, 4))))
    hooks = Hooks()
    assert job(2, hooks) == [2] * 20 and hooks.batches[0] > 0
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("restores", [True, False])
def test_a_newer_checkpoint_of_the_fit_wins_over_the_backup(solo, tmp_path, restores):
    def job(*callbacks):
        client = solo()
        model, trainer = counting(client, 20)
        checkpointer = client.checkpoint(tmp_path / "saved", every=5, model=model)
        if restores:
            checkpointer.restore()
        model.train_step = lambda batch, step=model.train_step: step(keras.tree.flatten(batch)[0])
        stop = keras.callbacks.ModelCheckpoint(
            tmp_path / "x.weights.h5", save_weights_only=True, save_freq=12
        )
        with client:
            callbacks = [Backup(tmp_path / "backup"), stop, *callbacks]
            trainer.fit(np.arange(20), batch_size=1, epochs=2, verbose=0, callbacks=callbacks)
        return model.seen.numpy().tolist()

    with pytest.raises(KeyboardInterrupt):
        job(Interrupt(1, 14))
    assert job(hooks := Hooks()) == [2] * 20 and hooks.batches[0] >= 10


def test_weights_that_were_saved_after_the_fit_are_not_taken_back(solo, tmp_path):
    client = solo()
    model, trainer = on_cluster(client, dense)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(X, Y, epochs=3, verbose=0, callbacks=[Backup(tmp_path / "b"), Interrupt(1, 0)])
    model.layers[-1].bias.assign([7.0])
    client.checkpoint(tmp_path / "saved", model=model).save()

    model, trainer = on_cluster(client, lambda: dense(keras.optimizers.SGD(0.0)))
    client.checkpoint(tmp_path / "saved", model=model).restore()
    model.optimizer.learning_rate = 0.0
    assert trainer.fit(X, Y, epochs=3, verbose=0, callbacks=[Backup(tmp_path / "b")]).epoch == [
        1,
        2,
    ]
    assert_close(model.layers[-1].bias.numpy(), np.array([7.0]))


def test_a_checkpoint_of_the_untrained_model_does_not_win_over_the_backup(solo, tmp_path):
    with solo() as client:
        first, trainer = on_cluster(client, dense)
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(
                X, Y, epochs=2, verbose=0, callbacks=[Backup(tmp_path / "b"), Interrupt(1, 0)]
            )
    client = solo()
    model, trainer = on_cluster(client, dense)
    client.checkpoint(tmp_path / "saved", model=model).save()
    trainer.fit(X, Y, epochs=2, verbose=0, callbacks=[Backup(tmp_path / "b")])
    assert model.optimizer.iterations.numpy() == 8


def test_a_finished_fit_deletes_its_backup_and_nothing_else(solo, tmp_path):
    client = solo()
    model, trainer = on_cluster(client, dense)
    checkpointer = client.checkpoint(tmp_path, model=model)
    trainer.fit(X, Y, verbose=0, callbacks=[Backup(tmp_path)])
    assert not (tmp_path / "fit").exists() and checkpointer.restore()
    with pytest.raises(ValueError, match="one BackupAndRestore"):
        trainer.fit(X, Y, callbacks=[Backup(tmp_path / "a"), Backup(tmp_path / "b")])


PREEMPTED = """
import json, os, signal, sys, keras, psclient
from psclient.tests.keras.model_pairs import Hooks
from psclient.tests.keras.test_backups import counting, numbers

def preempt(batch):
    if batch == 20:
        os.kill(os.getpid(), signal.SIGTERM)

client = psclient.Client(json.loads(sys.argv[1]))
callbacks = [keras.callbacks.BackupAndRestore(sys.argv[2]), Hooks(preempt)]
counting(client, 300)[1].fit(numbers([100] * 3), epochs=9, verbose=0, callbacks=callbacks)
"""


@pytest.mark.slow
def test_what_was_done_up_to_sigterm_is_kept(connect, servers, tmp_path):
    spec = servers.cluster(workers=1)
    with python(PREEMPTED, json.dumps(spec), tmp_path) as chief:
        try:
            assert chief.wait(2 * LIMIT) == 143
        finally:
            chief.kill()
    model, trainer = counting(connect(spec), 300)
    callbacks = [Backup(tmp_path), hooks := Hooks()]
    trainer.fit(numbers([100] * 3), epochs=9, verbose=0, callbacks=callbacks)
    assert set(model.seen.numpy()) == {9} and len(hooks.batches) < 2700 - 20
