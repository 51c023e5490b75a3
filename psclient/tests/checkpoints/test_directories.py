"""Damaged files, unfinished saves, and odd names of directories."""

import glob
import json
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.models import partitioner


def halve(file):
    os.truncate(file, os.path.getsize(file) // 2)


def empty(file):
    os.truncate(file, 0)


def flip_a_byte(file):
    with open(file, "r+b") as opened:
        data = opened.read()
        opened.seek(len(data) // 3)
        opened.write(bytes([data[len(data) // 3] ^ 0x55]))


class Saved:
    """A whole variable and a partitioned one, saved at 1 and at 2, and now at 3."""

    def __init__(self, client, directory, **options):
        with client.strategy.scope():
            self.variables = [tf.Variable(0.0), tf.Variable(tf.zeros([600, 4]))]
        self.checkpointer = client.checkpoint(directory, variables=self.variables, **options)
        self.paths = [self.set(value).checkpointer.save() for value in (1, 2)]
        self.set(3)

    def set(self, value):
        for variable in self.variables:
            variable.assign(tf.fill(variable.shape, float(value)))
        return self

    def values(self):
        return {value for variable in self.variables for value in np.ravel(variable.numpy())}


@pytest.fixture
def client(connect, cluster):
    return connect(cluster, variable_partitioner=partitioner(2))


@pytest.mark.parametrize("damage", [halve, empty, flip_a_byte, os.remove])
def test_each_damaged_file_is_named_and_the_newest_whole_checkpoint_is_used(
    client, tmp_path, damage
):
    saved = Saved(client, tmp_path / "checkpoints")
    older, newer = (sorted(glob.glob(f"{path}.*")) for path in saved.paths)
    assert len(newer) == 2  # an index, and a data file with all that is small
    for file in newer:
        shutil.copy(file, tmp_path / "whole")
        damage(file)
        with pytest.warns(UserWarning, match=f"{file} is"):
            assert saved.set(3).checkpointer.restore() is True
        assert saved.values() == {1}
        shutil.copy(tmp_path / "whole", file)

    damage(older[0]), damage(newer[1])
    with pytest.raises(tf.errors.DataLossError, match=f"{newer[1]} is.*{older[0]} is"):
        saved.set(3).checkpointer.restore()
    assert saved.values() == {3}


@pytest.mark.parametrize("damage", [halve, empty, flip_a_byte, os.remove])
def test_a_damaged_list_of_checkpoints_loses_none(client, tmp_path, damage):
    saved = Saved(client, tmp_path, keep=2)
    damage(tmp_path / "checkpoint")
    assert saved.checkpointer.restore() and saved.values() == {2}
    assert saved.checkpointer.save().endswith("ckpt-3")
    assert sorted(path.name for path in tmp_path.glob("*.index")) == [
        "ckpt-2.index",
        "ckpt-3.index",
    ]


def test_false_means_that_no_save_was_ever_finished(client, tmp_path):
    saved = Saved(client, tmp_path)
    for file in tmp_path.glob("ckpt-*"):
        file.unlink()
    with pytest.raises(tf.errors.DataLossError, match="ckpt-2.index is missing"):
        saved.checkpointer.restore()
    (tmp_path / "checkpoint").unlink()
    (tmp_path / "ckpt-1_temp").mkdir()  # as a first save leaves it, if it is killed near its end
    (tmp_path / "ckpt-1.index").write_text("half")
    assert saved.checkpointer.restore() is False
    saved.checkpointer.save()
    assert saved.set(4).checkpointer.restore() and saved.values() == {3}
    assert not list(tmp_path.glob("*_temp"))


def test_a_checkpoint_known_to_be_damaged_is_deleted_before_a_whole_one(client, tmp_path):
    saved = Saved(client, tmp_path, keep=2)
    halve(f"{saved.paths[1]}.index")
    with pytest.warns(UserWarning):
        saved.checkpointer.restore()
    saved.checkpointer.save()
    assert sorted(path.name for path in tmp_path.glob("*.index")) == [
        "ckpt-1.index",
        "ckpt-3.index",
    ]


def test_a_position_that_is_refused_changes_nothing(client, tmp_path):
    def data(shards):
        return psclient.ShardedDataset(range(shards), lambda n: tf.data.Dataset.range(2))

    begun, position = data(2), {"positions": [[0, 1]], "finished": [], "batches": 1, "sums": None}
    begun.deserialize(json.dumps({"version": 1, "shards": 2, "seed": None, "epoch": 0, **position}))
    saved = Saved(client, tmp_path, data=begun)
    with pytest.raises(ValueError, match="shards"):
        client.checkpoint(tmp_path, variables=saved.variables, data=data(3)).restore()
    assert saved.values() == {3}


@pytest.fixture(scope="module")
def two_checkpoints(cluster, tmp_path_factory):
    """A directory as `Saved` leaves it."""
    directory = tmp_path_factory.mktemp("saved")
    with psclient.Client(cluster, variable_partitioner=partitioner(2)) as client:
        Saved(client, directory)
    return directory


@pytest.mark.parametrize(
    "name", ["a b", "run*", "why?", "100%d", "{a,b}", "é日本", 'q"\n', "a]", "day-12", "-x", "a:b"]
)
def test_a_directory_name_is_taken_literally(client, tmp_path, two_checkpoints, name):
    shutil.copytree(two_checkpoints, tmp_path / "run2")  # which "run*" would match as a pattern
    saved = Saved(client, tmp_path / name, keep=1)
    assert saved.checkpointer.restore() and saved.values() == {2}
    assert {file.partition(".")[0] for file in os.listdir(tmp_path / name)} == {
        "checkpoint",
        "ckpt-2",
    }
    assert tf.train.load_checkpoint(f"{tmp_path}/run2/ckpt-1")


@pytest.mark.parametrize("name", ["run[1]", "back\\slash", "[lr=0.1]/inner", "\udcff"])
def test_a_directory_name_works_or_is_refused_at_once(client, tmp_path, name):
    with pytest.raises(ValueError, match="cannot read checkpoints from"):
        Saved(client, tmp_path / name)
    assert not os.listdir(tmp_path)


def test_a_link_gives_another_name_to_a_directory_that_tensorflow_cannot_read(client, tmp_path):
    (tmp_path / "run[1]").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "run[1]")
    saved = Saved(client, tmp_path / "link")
    assert saved.checkpointer.restore() and saved.values() == {2}
    with pytest.raises((tf.errors.OpError, RuntimeError)):
        tf.train.load_checkpoint(f"{tmp_path}/run[1]/ckpt-2")


def test_tensorflows_options_are_honoured(client, tmp_path):
    written = []
    options = tf.train.CheckpointOptions(
        experimental_io_device="/job:chief",
        experimental_write_callbacks=[written.append, lambda: written.append(None)],
        experimental_sharding_callback=tf.train.experimental.ShardByTaskPolicy(),
    )
    saved = Saved(client, tmp_path, options=options)
    assert written == [saved.paths[0], None, saved.paths[1], None]
    assert saved.checkpointer.restore() and saved.values() == {2}


def test_saving_and_restoring_trace_nothing(client, tmp_path, monkeypatch):
    """Servers never free all that a function took, and TensorFlow warns of retracing."""
    from tensorflow.python.eager import context

    with tf.device("/job:ps/task:0"):
        ids = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    data = psclient.ShardedDataset.from_arrays(np.arange(4), 2)
    saved, traced = Saved(client, tmp_path, ids=ids, data=data), []
    original = context.context().add_c_function
    monkeypatch.setattr(context.context(), "add_c_function", lambda f: traced.append(original(f)))
    saved.checkpointer.save()
    assert saved.checkpointer.restore() and not traced
    tf.function(lambda: 1).get_concrete_function()
    assert traced
