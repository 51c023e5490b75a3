"""The trainer on machines that are killed."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.tests.keras.model_pairs import (
    Hooks,
    X,
    Y,
    assert_close,
    counting,
    dense,
    model_pair,
    on_cluster,
)
from psclient.tests.models import partitioner
from psclient.tests.support import LIMIT, until_live

MANY = np.tile(X, (16, 1)) + np.linspace(0, 1, 1600, dtype="float32")[:, None], np.tile(Y, (16, 1))


@pytest.mark.slow
def test_through_a_killed_worker(servers, connect):
    client = connect(servers.cluster(workers=2))
    local, model, trainer = model_pair(client, lambda: dense("adam", metrics=["auc"]))

    def killing():
        until_live(client, 0, 1)

        def kill(batch, logs):
            if batch == 20:
                servers.restart("worker", 0)

        names = "on_train_batch_end", "on_test_batch_end", "on_predict_batch_end"
        return [keras.callbacks.LambdaCallback(**dict.fromkeys(names, kill))]

    x, y = MANY
    assert trainer.fit(x, y, 2, verbose=0, callbacks=killing()).epoch == [0]
    assert 800 <= model.optimizer.iterations.numpy() < 900
    local.set_weights(model.get_weights())
    evaluated = trainer.evaluate(
        ShardedDataset.from_arrays(MANY, 1), verbose=0, callbacks=killing()
    )
    assert model.metrics[0].count.numpy() == 1600
    assert_close(evaluated, local.evaluate(x, y, 1600, verbose=0))
    assert_close(trainer.predict(x, 1, verbose=0, callbacks=killing()), local(x).numpy())


@pytest.mark.slow
def test_through_a_ps_restart(servers, connect, tmp_path):
    client = connect(servers.cluster(workers=1, ps=2), variable_partitioner=partitioner(2))
    local, model, trainer = model_pair(client, lambda: dense("adam", metrics=["accuracy"]))
    x, y = (part[:320] for part in MANY)
    options = {"epochs": 2, "verbose": 0, "shuffle": False, "validation_data": (X, Y)}

    def restarting_once():
        def restart(batch):
            if model.history.epoch == [0] and batch == 3 and not restarts:
                restarts.append(servers.restart("ps", 1))

        restarts = []
        return Hooks(restart)

    def assert_as_if_nothing_had_happened(*data, callbacks=()):
        history = trainer.fit(*data, **options, callbacks=[restarting_once(), *callbacks]).history
        assert_close(history, local.fit(x, y, 8, **options).history)
        assert_close(model.get_weights(), local.get_weights())

    assert_as_if_nothing_had_happened(
        x, y, 8, callbacks=[keras.callbacks.BackupAndRestore(tmp_path / "b")]
    )
    client.checkpoint(tmp_path / "checkpoints", every=7, model=model)
    assert_as_if_nothing_had_happened(x, y, 8)
    assert_as_if_nothing_had_happened(ShardedDataset.from_arrays((x, y), 8, shard_size=80))


def test_with_no_checkpoint_a_ps_failure_is_raised(servers, connect):
    _, trainer = on_cluster(connect(servers.cluster(workers=1)), dense)
    kill = Hooks(lambda batch: batch or servers.kill("ps", 0))
    with pytest.raises(psclient.ParameterServerFailureError, match="/job:ps"):
        trainer.fit(*MANY, 1, verbose=0, callbacks=[kill])


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_sync_goes_on_while_workers_come_and_go(servers, connect, sharded):
    client = connect(servers.cluster(workers=4, token=""))
    with client.strategy.scope():
        model = counting()
    faults = {
        20: lambda: servers.kill("worker", 0),
        60: lambda: servers.freeze("worker", 1),
        100: lambda: client.remove_worker(2),
        140: lambda: client.add_worker(servers.start("worker", 4, token="")),
    }
    arrays = np.ones((300, 3), "float32"), np.ones((300, 1), "float32")
    data = (ShardedDataset.from_arrays(arrays, 1, shard_size=25),) if sharded else (*arrays, 1)
    strike = Hooks(lambda batch: faults.pop(batch, list)())
    psclient.keras.Trainer(model, client, "sync").fit(*data, verbose=0, callbacks=[strike])
    assert not faults
    assert 300 <= model.optimizer.iterations.numpy() <= 304
    assert 300 / 4 <= model.get_weights()[1][0] < 300  # which counts the rounds


def test_a_recovery_ends_the_round_of_a_fit_that_failed(servers, connect):
    client = connect(servers.cluster(workers=1, token=""), ps_timeout=1)
    with client.strategy.scope():
        model = counting()
    x, y = np.ones((50, 3), "float32"), np.ones((50, 1), "float32")
    freeze = Hooks(lambda batch: batch or servers.freeze("ps", 0))
    with pytest.raises(psclient.ParameterServerFailureError):
        psclient.keras.Trainer(model, client, "sync").fit(x, y, 1, verbose=0, callbacks=[freeze])
    servers.thaw("ps", 0)
    client.recover()
    (before,) = model.get_weights()[1]
    client.schedule(tf.function(lambda: client.strategy.run(model.train_step, ((x, y),))))
    client.join(LIMIT)
    assert model.get_weights()[1] == pytest.approx([before + 1])
