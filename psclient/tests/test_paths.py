"""Paths that are URLs: those that TensorFlow can open, and those that it cannot."""

import json

import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.tests.support import counter


@pytest.mark.parametrize("url", ["hdfs://127.0.0.1/a", "s3://user:secret@127.0.0.1/a", "my-fs://a"])
def test_a_scheme_that_tensorflow_lacks_is_refused_at_once(client, url):
    count = counter(client)
    for use in (
        lambda: client.checkpoint(url, count=count),
        lambda: client.warm_start(url, count=count),
        lambda: client.export_trace(url),
        lambda: ShardedDataset.from_text(url, 2),
        lambda: ShardedDataset.from_tfrecords([url], 2, {"a": tf.io.FixedLenFeature([], "int64")}),
        lambda: psclient.run(print, evaluate_fn=print, checkpoint_dir=url),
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
