"""Starting a changed model from an earlier one's checkpoint."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.checkpoints.click_models import (
    Listed,
    batch,
    functional,
    scramble,
    state_of,
    table,
    train,
)
from psclient.tests.models import partitioner

pytestmark = pytest.mark.shared_client


def files_in(directory):
    return {path.name: path.stat().st_mtime_ns for path in (directory, *directory.iterdir())}


@pytest.mark.parametrize(("parts_before", "parts_after"), [(1, 3), (2, 1), (3, 2)])
def test_tables_are_loaded_by_name_may_be_resized_and_may_be_split_differently(
    connect, cluster, tmp_path, parts_before, parts_after
):
    with connect(cluster, variable_partitioner=partitioner(parts_before)) as client:
        with client.strategy.scope():
            old = functional({"ad": 8, "user": 5, "site": 8, "gone": 8})
            scramble(old)
        client.checkpoint(tmp_path, model=old).save()
        saved = {feature: table(old, feature) for feature in ("ad", "user", "site")}
        dense, steps = old.layers[-1].get_weights(), old.optimizer.iterations.numpy()
    files = files_in(tmp_path)

    client = connect(cluster, variable_partitioner=partitioner(parts_after))
    with client.strategy.scope():
        new = functional({"geo": 8, "user": 12, "site": 4, "ad": 8}, keras.optimizers.Adagrad(0.5))
    fresh = {f: new.get_layer(f"emb_{f}").embeddings.numpy() for f in ("geo", "user")}
    report = client.warm_start(tmp_path, model=new)

    np.testing.assert_equal(table(new, "ad"), saved["ad"])
    np.testing.assert_equal(table(new, "user")[:, :5], saved["user"])
    np.testing.assert_equal(table(new, "user")[0, 5:], fresh["user"][5:])
    np.testing.assert_equal(table(new, "user")[1, 5:], np.float32(0.1))
    np.testing.assert_equal(table(new, "site"), saved["site"][:, :4])
    np.testing.assert_equal(table(new, "geo")[0], fresh["geo"])
    np.testing.assert_equal(new.layers[-1].get_weights(), dense)
    assert new.optimizer.iterations.numpy() == steps and new.optimizer.learning_rate.numpy() == 0.5
    assert "5 rows of 12" in report.loaded["model/emb_user/embeddings"]
    assert "first 4 of 8" in report.loaded["model/emb_site/embeddings"]
    assert "model/emb_gone/embeddings" in report.skipped
    assert "model/emb_geo/embeddings" in report.not_found
    assert "Not found: 2\n  model/emb_geo/embeddings\n" in str(report)
    if parts_after == 2:
        train(client, new, "geo", "user", "site", "ad")
    assert files_in(tmp_path) == files


def test_one_checkpoint_can_be_named_and_a_directory_gives_its_newest_whole_one(client, tmp_path):
    with client.strategy.scope():
        v = tf.Variable(0)
    checkpointer = client.checkpoint(tmp_path, v=v)
    paths = [checkpointer.save() for _ in range(3) if v.assign_add(1)]
    for path, value in ((paths[0], 1), (f"{paths[1]}.index", 2), (tmp_path, 3)):
        client.warm_start(path, v=v)
        assert v.numpy() == value
    os.truncate(f"{paths[2]}.index", 10)
    with pytest.warns(UserWarning, match="ckpt-3.index is short"):
        assert client.warm_start(tmp_path, v=v).path == paths[1]
    with pytest.raises(tf.errors.DataLossError, match="ckpt-3.index"):
        client.warm_start(paths[2], v=v)


def test_it_raises_if_nothing_matches_or_there_is_no_checkpoint(client, tmp_path):
    with client.strategy.scope():
        old, unbuilt = functional({"ad": 8, "user": 8}), Listed(["ad"])
        other = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, name="other")])
        other.compile("adagrad", "mse")
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=str(path)):
            client.warm_start(path, model=old)
    assert not os.listdir(tmp_path)
    client.checkpoint(tmp_path, model=old).save()
    for trackables in ({"model": other}, {"model": unbuilt}, {"net": old}):
        with pytest.raises(ValueError, match="(?s)Nothing matches.*model/emb_ad/embeddings"):
            client.warm_start(tmp_path, **trackables)
    with pytest.raises(ValueError, match="Name what to load"):
        client.warm_start(tmp_path)


def test_tables_with_no_name_go_by_their_inputs_and_new_layers_by_their_shapes(client, tmp_path):
    with client.strategy.scope():
        old = functional({"ad": 8, "user": 8}, name=None, hidden=[3])
        new = functional({"geo": 8, "ad": 8, "user": 8}, name=None, hidden=[3, 3])
        scramble(old)
    client.checkpoint(tmp_path, model=old).save()
    before, saved = new.get_weights(), old.get_weights()
    client.warm_start(tmp_path, model=new)
    geo, ad, user, *first, added, _, last, bias = new.get_weights()
    np.testing.assert_equal([ad, user, *first, last, bias], saved)
    np.testing.assert_equal([geo, added], [before[0], before[5]])


def test_tables_that_cannot_be_told_apart_are_not_guessed(client, tmp_path):
    with client.strategy.scope():
        old, new = Listed(["ad", "user"], None), Listed(["geo", "ad", "user"], None)
        old(batch("ad", "user")), new(batch("geo", "ad", "user"))
    client.checkpoint(tmp_path, model=old).save()
    before = state_of(new)
    with pytest.raises(ValueError, match="Give each such layer a name"):
        client.warm_start(tmp_path, model=new)
    np.testing.assert_equal(state_of(new), before)


def test_a_dense_layer_with_more_inputs_is_not_taken_for_a_table_that_has_grown(client, tmp_path):
    with client.strategy.scope():
        old, new = (
            keras.Sequential([keras.Input((width,)), keras.layers.Dense(1, name="out")])
            for width in (2, 3)
        )
    client.checkpoint(tmp_path, model=old).save()
    assert "model/out/kernel" in client.warm_start(tmp_path, model=new).skipped


def test_a_hash_table_is_loaded_and_a_position_is_not(client, tmp_path):
    def make():
        with tf.device("/job:ps/task:1"):
            ids = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        return {"ids": ids, "data": psclient.ShardedDataset.from_arrays(np.arange(4), 2)}

    old, new = make(), make()
    old["ids"].insert("ada", 7)
    client.run_epoch(lambda rows: tf.size(rows), old["data"])
    client.checkpoint(tmp_path, **old).save()
    assert "position" in client.warm_start(tmp_path, **new).skipped["data"]
    assert new["ids"].lookup(tf.constant("ada")) == 7 and new["data"].epoch == 0
