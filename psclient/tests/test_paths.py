"""Paths that are URLs: those that TensorFlow can open, and those that it cannot."""

import json

import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.tests.checkpoints.chained_tables import Tables, increment
from psclient.tests.support import counter

VALUE = ".ATTRIBUTES/VARIABLE_VALUE"


@pytest.mark.parametrize("url", ["hdfs://127.0.0.1/a", "s3://user:secret@127.0.0.1/a", "my-fs://a"])
def test_a_scheme_that_tensorflow_lacks_is_refused_at_once(client, url):
    count = counter(client)
    for_checkpoints = (
        lambda: client.checkpoint(url, count=count),
        lambda: client.warm_start(url, count=count),
        lambda: psclient.restore(url, count=count),
        lambda: psclient.run(print, evaluate_fn=print, checkpoint_dir=url),
    )
    for use in (
        lambda: client.export_trace(url),
        lambda: ShardedDataset.from_text(url, 2),
        lambda: ShardedDataset.from_tfrecords([url], 2, {"a": tf.io.FixedLenFeature([], "int64")}),
        *(for_checkpoints if url.startswith("my-fs") else ()),
    ):
        with pytest.raises(ValueError, match=r"no file system for [\w-]+:// .* Mount") as caught:
            use()
        assert "secret" not in str(caught.value)
    with pytest.raises(ValueError, match="only local files"):
        psclient.run(print, files=[url])


def test_export_trace_goes_through_gfile(client, tmp_path):
    client.schedule(tf.function(lambda: tf.constant(1))).fetch()
    for url in f"file://{tmp_path}/trace.json", "ram://trace.json":
        client.export_trace(url)
        with tf.io.gfile.GFile(url) as file:
            assert json.load(file)["traceEvents"]
    with pytest.raises(FileNotFoundError, match="absent"):
        client.export_trace(tmp_path / "absent" / "trace.json")


@pytest.mark.parametrize("url", ["file://{}/run", "ram://{}/run"])
def test_checkpoints_go_wherever_tensorflow_goes(client, tmp_path, url):
    with client.strategy.scope():
        large = tf.Variable(tf.ones([1000, 500]))
    tables = Tables(client).build().train(range(100))
    checkpointer = client.checkpoint(url := url.format(tmp_path), large=large, **tables.trackables)
    full = checkpointer.save()
    tables.train([1, 200])
    increment(client, url)
    expected = tables.state()
    large.assign(0 * large)
    assert tables.train([5]) and checkpointer.restore() and large.numpy().all()
    np.testing.assert_equal(tables.state(), expected)
    assert tf.compat.v1.train.NewCheckpointReader(full).get_tensor(f"large/{VALUE}").all()
