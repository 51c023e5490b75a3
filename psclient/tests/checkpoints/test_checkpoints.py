"""Saving and restoring."""

import datetime
import json
import os

import numpy as np
import pytest
import tensorflow as tf

from psclient.tests import models
from psclient.tests.support import LIMIT, Latch, counter, in_background, python, until


def saved(directory, name="count"):
    """The value of one variable in each checkpoint, oldest first, read by plain TensorFlow."""
    paths = tf.train.get_checkpoint_state(directory).all_model_checkpoint_paths
    return [tf.train.load_variable(path, f"{name}/.ATTRIBUTES/VARIABLE_VALUE") for path in paths]


def test_save_and_restore(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    count = counter(client)
    checkpointer = client.checkpoint("relative", count=count, keep=2)
    assert checkpointer.restore() is False
    for value in (1, 2, 3):
        count.assign(value)
        path = checkpointer.save()
    assert saved(tmp_path / "relative") == [2, 3]
    count.assign(9)
    assert checkpointer.restore() is True and count.numpy() == 3
    local = tf.Variable(0, dtype=tf.int64)
    tf.train.Checkpoint(count=local).restore(path).assert_consumed()
    assert local.numpy() == 3
    assert client.checkpoint("relative", count=count).save().endswith("ckpt-4")


def test_every_so_many_closures_is_exact_and_consistent(client, tmp_path):
    count, twin = counter(client), counter(client)
    step = tf.function(lambda: twin.assign_add(tf.sign(count.assign_add(1))))
    client.checkpoint(tmp_path, every=100, keep=None, count=count, twin=twin)
    for _ in range(450):
        client.schedule(step)
    client.join()
    assert saved(tmp_path) == saved(tmp_path, "twin") == [100, 200, 300, 400]


def test_every_so_often(client, tmp_path):
    count = counter(client)
    client.checkpoint(tmp_path, every=datetime.timedelta(milliseconds=20), count=count)
    client.schedule(tf.function(lambda: count.assign_add(1))).fetch()
    until(lambda: tf.train.latest_checkpoint(tmp_path))
    client.close()
    assert saved(tmp_path) == [1]


def test_a_save_waits_for_running_closures_and_holds_back_others(client, tmp_path):
    latch, count = Latch(client, busy=True), counter(client)
    checkpointer = client.checkpoint(tmp_path, count=count, spins=latch.spins)
    latch.occupy()
    saving = in_background(checkpointer.save)
    until(lambda: client._queue.barrier.limits)
    late = client.schedule(tf.function(lambda: count.assign_add(1)))
    latch.open()
    saving.result(LIMIT)
    assert late.fetch() == 1
    assert saved(tmp_path) == [0] and saved(tmp_path, "spins") == [latch.spins.numpy()]


def test_a_save_that_fails_in_the_background_is_raised(client, tmp_path):
    count = counter(client)
    client.checkpoint(tmp_path / "gone", every=1, count=count)
    (tmp_path / "gone").rmdir()
    (tmp_path / "gone").write_text("now a file")
    client.schedule(tf.function(lambda: count.assign_add(1)))
    with pytest.raises(tf.errors.OpError, match="gone"):
        client.join()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be"),
        ({"every": 1.5}, "every must be"),
        ({"every": datetime.timedelta(0)}, "every must be"),
        ({"keep": 0}, "keep must be"),
        ({"count": 5}, "trackable"),
    ],
)
@pytest.mark.shared_client
def test_bad_options(client, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        client.checkpoint(tmp_path, **{"count": counter(client), **options})


def test_a_checkpoint_that_does_not_fit_changes_nothing(client, tmp_path):
    with client.strategy.scope():
        a, b, wide = tf.Variable([1.0]), tf.Variable([2.0]), tf.Variable([3.0, 3.0])
    client.checkpoint(tmp_path, a=a, b=b).save()
    a.assign([5.0])
    with pytest.raises(ValueError, match=r"has b with shape \(1,\)"):
        client.checkpoint(tmp_path, a=a, b=wide).restore()
    with pytest.raises(ValueError, match="has no value for"):
        client.checkpoint(tmp_path, a=a, c=wide).restore()
    assert a.numpy() == [5]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tf-keras", "legacy", "keras"])
def test_slots_restore_before_the_optimizer_is_built_and_on_other_ps_tasks(
    connect, cluster, tmp_path, kind
):
    def client_with(parts):
        spec = cluster.spec
        partitioner = None if kind == "keras" else models.partitioner(parts)
        ps = dict(list(spec["ps"].items())[: min(parts, 2)])
        return connect({**spec, "ps": ps}, variable_partitioner=partitioner)

    with client_with(2) as client:
        model = models.Embedder(client, kind)
        client.schedule(model.step).fetch()
        client.checkpoint(tmp_path, **model.trackables).save()
        client.schedule(model.step).fetch()
        expected = model.values()
    for parts in (3, 1):
        with client_with(parts) as client:
            model = models.Embedder(client, kind)
            assert client.checkpoint(tmp_path, **model.trackables).restore()
            client.schedule(model.step).fetch()
            np.testing.assert_equal(model.values(), expected)


KILLED_WHILE_SAVING = """
import json, sys, psclient, tensorflow as tf

client = psclient.Client(json.loads(sys.argv[1]))
with client.strategy.scope():
    count, ballast = tf.Variable(0, dtype=tf.int64), tf.Variable(tf.zeros([10_000_000]))
checkpointer = client.checkpoint(sys.argv[2], count=count, ballast=ballast, keep=1)
while True:
    ballast.assign(tf.fill(ballast.shape, float(count.assign_add(1))))
    checkpointer.save()
"""


@pytest.mark.slow
def test_a_client_killed_during_a_save_leaves_the_previous_checkpoint(client, cluster, tmp_path):
    def saving_again():
        names = os.listdir(tmp_path)
        return "checkpoint" in names and any(name.endswith("_temp") for name in names)

    with python(KILLED_WHILE_SAVING, json.dumps(cluster.spec), tmp_path) as victim:
        try:
            until(saving_again, 100)
        finally:
            victim.kill()
    with client.strategy.scope():
        count, ballast = tf.Variable(0, dtype=tf.int64), tf.Variable(tf.zeros([10_000_000]))
    assert client.checkpoint(tmp_path, count=count, ballast=ballast).restore()
    assert count.numpy() >= 1 and np.all(ballast.numpy() == count.numpy())
