"""No default setting loses a good checkpoint, or the last state of a job."""

import concurrent.futures
import gc
import json
import os
import signal
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.process_state import PROCESS
from psclient.tests.checkpoints.test_checkpoints import saved
from psclient.tests.keras.model_pairs import X, Y, dense, on_cluster
from psclient.tests.models import partitioner
from psclient.tests.support import (
    LIMIT,
    Latch,
    counter,
    in_background,
    python,
    run_python,
    short_and_default,
    until,
)
from psclient.timings import TIMINGS
from psclient.variables import entries


def count_to(client, count, steps):
    step = tf.function(lambda: count.assign_add(1))
    for _ in range(steps):
        client.schedule(step)
    client.join()


def files_in(directory):
    return sorted(os.listdir(directory))


@pytest.mark.parametrize("end", ["with", "close", "checkpointer", "exit"])
def test_a_job_with_automatic_saves_that_ends_normally_saves_its_last_state(client, tmp_path, end):
    count = counter(client)
    automatic = client.checkpoint(tmp_path / "automatic", every=10, count=count)
    client.checkpoint(tmp_path / "by hand", count=count)
    count_to(client, count, 13)
    if end == "exit":
        client.__exit__(SystemExit, SystemExit(0))
    elif end == "with":
        client.__exit__(None, None)
    else:
        (client if end == "close" else automatic).close()
    assert saved(tmp_path / "automatic") == [10, 13] and not files_in(tmp_path / "by hand")


def test_the_last_state_is_not_saved_twice_nor_after_an_error(connect, cluster, tmp_path):
    with connect(cluster) as client:
        client.checkpoint(tmp_path / "even", every=5, count=(count := counter(client)))
        count_to(client, count, 10)
    with pytest.raises(ZeroDivisionError), connect(cluster) as client:
        client.checkpoint(tmp_path / "failed", every=5, count=(count := counter(client)))
        count_to(client, count, 7)
        raise ZeroDivisionError
    assert saved(tmp_path / "even") == [5, 10] and saved(tmp_path / "failed") == [5]


@short_and_default("last_calls", 0.05)
def test_closing_with_a_call_that_never_ends_still_saves(client, tmp_path, monkeypatch, seconds):
    monkeypatch.setattr(TIMINGS, "last_calls", seconds)
    latch, count = Latch(client), counter(client)
    client.checkpoint(tmp_path, every=10, count=count)
    count_to(client, count, 3)
    latch.occupy()
    client.close()
    assert saved(tmp_path) == [3]


def test_what_a_callback_changes_at_the_end_of_fit_is_in_the_last_save(solo, tmp_path):
    with solo() as client:
        model, trainer = on_cluster(client, dense)
        client.checkpoint(tmp_path, every=4, model=model)
        finish = keras.callbacks.LambdaCallback(on_train_end=lambda _: bias.assign([7.0]))
        bias = model.layers[-1].bias
        trainer.fit(X, Y, 25, verbose=0, callbacks=[finish])
    bias.assign([0.0])
    solo().warm_start(tmp_path, model=model)
    assert bias.numpy() == [7]


NEVER_CLOSED = """
import json, sys, psclient, tensorflow as tf

client = psclient.Client(json.loads(sys.argv[1]))
with client.strategy.scope():
    count = tf.Variable(0)
client.checkpoint(sys.argv[2], every=1000, count=count)
client.schedule(tf.function(lambda: count.assign_add(3))).fetch()
"""


@pytest.mark.slow
def test_a_program_that_never_closes_its_client_saves_as_it_exits(servers, tmp_path):
    run_python(NEVER_CLOSED, json.dumps(servers.cluster(workers=1)), tmp_path)
    assert saved(tmp_path) == [3]


def test_a_last_save_that_fails_is_raised_and_the_client_closes(client, tmp_path):
    count = counter(client)
    client.checkpoint(tmp_path / "gone", every=10, count=count)
    count_to(client, count, 1)
    (tmp_path / "gone").rmdir()
    (tmp_path / "gone").write_text("now a file")
    with pytest.raises(tf.errors.OpError, match="gone"):
        client.close()
    assert PROCESS.client is None


def test_closing_raises_the_failure_of_an_automatic_save_that_nobody_has_seen(client, tmp_path):
    with client.strategy.scope():
        weight = tf.Variable(0.0)
    client.checkpoint(tmp_path, every=1, weight=weight)
    client.schedule(tf.function(lambda: weight.assign(np.nan))).fetch()
    until(lambda: client.diagnose().bottleneck == "loss not finite")
    with pytest.raises(ValueError, match="weight is not finite"):
        client.close()


def test_closing_raises_if_a_lost_ps_has_taken_the_last_state(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=1))
    client.checkpoint(tmp_path, every=1000, count=(count := counter(client)))
    count_to(client, count, 3)
    servers.kill("ps", 0)
    until(lambda: client.status().ps[0].state == "lost")
    with pytest.raises(psclient.ParameterServerFailureError):
        client.close()


def test_a_trial_that_has_diverged_is_closed_all_the_same(client, tmp_path):
    with client.strategy.scope():
        weight = tf.Variable(0.0)
    checkpointer = client.checkpoint(tmp_path, every=1000, weight=weight)
    client.schedule(tf.function(lambda: weight.assign(np.nan))).fetch()
    with pytest.raises(ValueError, match="weight is not finite"):
        checkpointer.close()
    on_cluster(client, dense)[1].fit(X, Y, verbose=0)  # which saves each open checkpointer
    assert not list(tmp_path.glob("ckpt*"))


def test_a_closed_checkpointer_keeps_no_model_alive_for_an_unbuilt_optimizer(client, tmp_path):
    def make():
        with client.strategy.scope():
            return {"model": dense(), "optimizer": keras.optimizers.Adam()}

    first, second = make(), make()
    with client.strategy.scope():
        first["optimizer"].build(first["model"].trainable_variables)
    client.checkpoint(tmp_path, **first).save()
    checkpointer = client.checkpoint(tmp_path, **second)
    checkpointer.restore(), checkpointer.close()
    model = weakref.ref(second.pop("model"))
    gc.collect()
    assert model() is not None  # the optimizer may yet be built, and then gets its slots
    second.clear(), gc.collect()
    assert model() is None


def test_what_a_run_has_not_restored_is_kept_by_it_and_by_later_runs(connect, cluster, tmp_path):
    def run(first, steps, restores):
        with connect(cluster) as client:
            (count := counter(client)).assign(first)
            checkpointer = client.checkpoint(tmp_path, every=1, keep=2, count=count)
            assert not restores or checkpointer.restore()
            count_to(client, count, steps)
        return saved(tmp_path)

    assert run(100, 3, restores=False) == [102, 103]
    assert run(0, 4, restores=False) == [102, 103, 3, 4]
    assert run(0, 3, restores=True) == [102, 103, 6, 7]


def test_another_model_in_the_same_directory_is_another_run(client, tmp_path):
    first, second = counter(client), counter(client)
    for value, count in enumerate([first, first, second, second]):
        count.assign(value)
        client.checkpoint(tmp_path, keep=1, count=count).save()
    assert saved(tmp_path) == [1, 3]


HOLDER = """
import sys
from psclient.checkpoints.directory_lock import DirectoryLock

lock = DirectoryLock(sys.argv[1])
print("locked", flush=True)
input()
lock.announce_leaving()
print("leaving", flush=True)
input()
"""


@short_and_default("directory_lock", 0.05)
def test_a_second_live_job_is_refused_and_one_that_is_leaving_is_waited_for(
    client, tmp_path, monkeypatch, seconds
):
    monkeypatch.setattr(TIMINGS, "directory_lock", seconds)
    count = counter(client)
    first = client.checkpoint(tmp_path, count=count)
    first.save(), first.close()
    checkpointer, before = client.checkpoint(tmp_path, count=count), files_in(tmp_path)
    with python(HOLDER, tmp_path) as other:
        try:
            assert other.stdout.readline() == "locked\n"
            for action in checkpointer.restore, checkpointer.save:
                with pytest.raises(RuntimeError, match=f"{tmp_path}: process {other.pid} on"):
                    action()
            assert files_in(tmp_path) == before and client.warm_start(tmp_path, count=count)
            print(file=other.stdin, flush=True)
            assert other.stdout.readline() == "leaving\n"
            restoring = in_background(checkpointer.restore)
            with pytest.raises(concurrent.futures.TimeoutError):
                restoring.exception(0.3)
        finally:
            other.send_signal(signal.SIGKILL)
    assert restoring.result(LIMIT)


def test_with_no_locks_a_job_that_meets_another_jobs_checkpoint_stops(client, tmp_path):
    count, theirs = counter(client), tf.Variable(9, dtype=tf.int64)
    checkpointer = client.checkpoint(f"file://{tmp_path}", keep=1, count=count)
    checkpointer.save()
    tf.train.CheckpointManager(tf.train.Checkpoint(count=theirs), tmp_path, 9).save(2)
    for action in checkpointer.save, checkpointer.restore, client.recover:
        with pytest.raises(RuntimeError, match="Another job has saved .*ckpt-2"):
            action()
    assert saved(tmp_path) == [0, 9] and count.numpy() == 0


@pytest.mark.parametrize("kind", ["whole", "in ranges", "half", "dynamic", "by tensorflow"])
def test_weights_that_are_not_finite_are_named_and_replace_nothing(
    connect, cluster, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(entries, "RANGE_BYTES", 100 if kind == "in ranges" else 1 << 20)
    client = connect(cluster, variable_partitioner=None if kind == "whole" else partitioner(2))
    with client.strategy.scope():
        best = tf.Variable(np.inf, trainable=False)
        if kind == "dynamic":
            layer = psclient.keras.DynamicEmbedding(2, 50)
        else:
            layer = keras.layers.Embedding(50, 2, dtype="float16" if kind == "half" else None)
        layer(np.arange(50), training=True)
    policy = tf.train.experimental.ShardByTaskPolicy() if kind == "by tensorflow" else None
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    checkpointer = client.checkpoint(tmp_path, keep=1, options=options, ads=layer, best=best)
    checkpointer.save()
    before, rows = files_in(tmp_path), layer.weights[0].numpy()
    rows[47, 1] = -np.inf if kind == "half" else np.nan
    layer.weights[0].assign(rows)
    with pytest.raises(ValueError, match="ads/(embeddings|rows) is not finite"):
        checkpointer.save()
    assert files_in(tmp_path) == before
    assert client.diagnose().bottleneck == "loss not finite"
    assert checkpointer.restore() and np.isfinite(layer.weights[0].numpy()).all()
    assert client.diagnose().bottleneck != "loss not finite"


def test_a_large_weight_may_have_a_sum_that_overflows_but_no_nan(client, tmp_path):
    with client.strategy.scope():
        table = tf.Variable(tf.fill([1024, 512], 1e38))
    checkpointer = client.checkpoint(tmp_path, table=table)
    checkpointer.save()
    table.assign(tf.tensor_scatter_nd_update(tf.ones([1024, 512]), [[1000, 7]], [np.nan]))
    with pytest.raises(ValueError, match="table is not finite"):
        checkpointer.save()


def test_fit_stops_at_the_save_that_finds_a_nan_even_after_its_last_batch(solo, tmp_path):
    client, x = solo(), X.copy()
    x[80] = np.nan
    model, trainer = on_cluster(client, dense)
    client.checkpoint(tmp_path, every=5, keep=1, model=model)
    with pytest.raises(ValueError, match="model/dense/(kernel|bias) is not finite"):
        trainer.fit(x, Y, 10, shuffle=False, verbose=0)
    assert "has been nan since batch 9 of epoch 1" in client.diagnose().evidence
    client.close()  # which does not raise that again
    solo().warm_start(tmp_path, model=model)
    assert model.optimizer.iterations.numpy() == 5 and np.isfinite(model(X)).all()


def test_diagnose_names_the_loss_of_an_epoch_that_is_not_finite(client):
    data = psclient.ShardedDataset.from_arrays(np.array([1.0, 0.0]), 1)
    client.run_epoch(lambda x: {"loss": x, "ratio": 1 / x}, data)
    assert client.diagnose().bottleneck != "loss not finite"
    client.run_epoch(lambda x: {"loss": 1 / x}, data)
    assert "The loss is not finite: it has been inf" in str(client.diagnose())


@pytest.mark.parametrize("broken", ["directory", "list", "vanished"])
def test_an_error_of_the_storage_is_never_taken_for_no_checkpoint(client, tmp_path, broken):
    folder, count = tmp_path / "run", counter(client)
    checkpointer = client.checkpoint(folder, count=count)
    checkpointer.save()
    victim = folder / "checkpoint" if broken == "list" else folder
    victim.rename(tmp_path / "aside")
    actions = [checkpointer.restore]
    if broken != "vanished":
        victim.symlink_to(victim)  # each access now gives ELOOP
        actions += [checkpointer.save, lambda: client.warm_start(folder, count=count)]
    for action in actions:
        with pytest.raises(tf.errors.OpError, match="run"):
            action()
    victim.unlink(missing_ok=True)
    (tmp_path / "aside").rename(victim)
    assert checkpointer.restore() and saved(folder) == [0]


def test_a_save_that_fails_at_its_last_step_leaves_no_file(client, tmp_path):
    checkpointer = client.checkpoint(tmp_path, count=counter(client))
    checkpointer.save()
    (tmp_path / "checkpoint.new").mkdir()  # so the list cannot be written
    before = files_in(tmp_path)
    with pytest.raises(tf.errors.OpError, match="checkpoint.new"):
        checkpointer.save()
    assert files_in(tmp_path) == before
    (tmp_path / "checkpoint.new").rmdir()
    assert checkpointer.save().endswith("ckpt-2") and checkpointer.restore()


def test_a_closed_checkpointer_frees_its_objects_and_is_saved_no_more(solo, tmp_path):
    client, finished = solo(), []
    for trial in "ab":
        model, trainer = on_cluster(client, lambda: dense("adam"))
        checkpointer = client.checkpoint(tmp_path / trial, every=1000, model=model)
        checkpointer.restore()
        trainer.fit(X, Y, verbose=0)
        checkpointer.close()
        finished.append((checkpointer, weakref.ref(model), files_in(tmp_path / trial)))
    (checkpointer, first, files), _ = finished
    gc.collect()
    assert first() is None and files_in(tmp_path / "a") == files and "ckpt-2.index" in files
    checkpointer.close()
    for action in checkpointer.save, checkpointer.restore:
        with pytest.raises(RuntimeError, match="is closed"):
            action()
