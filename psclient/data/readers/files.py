"""Finds the files of a `ShardedDataset`, and reads TFRecord and text files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from psclient import paths
from psclient.units import check_size

_NOT_DATA = (".crc", "_$folder$", "._COPYING_")


def matching_files(pattern: str | os.PathLike[str]) -> dict[str, int | None]:
    """Returns the size of each file that matches `pattern`, by path, or raises if there are none.

    The paths are sorted. They are absolute, because a worker may have another working directory.
    """
    text = paths.absolute(pattern)
    try:
        found = [text] if tf.io.gfile.exists(text) else tf.io.gfile.glob(text)
    except tf.errors.NotFoundError:
        found = []
    files: dict[str, int | None] = {}
    for path in sorted(found):
        try:
            status = tf.io.gfile.stat(path)
        except tf.errors.OpError:  # the epoch fails with the file's name if workers cannot read it
            files[path] = None
        else:
            if not status.is_directory:
                files[path] = status.length
    if not files:
        hint = " It matches only directories: add /* to it." if found else ""
        raise FileNotFoundError(f"No file matches {text}.{hint}")
    return files


def tfrecord_read_fn(
    batch_size: int, features: Mapping[str, Any] | None
) -> Callable[[tf.Tensor], tf.data.Dataset]:
    """Returns a `read_fn` that batches a file's records, and parses them if `features` is given."""
    batch_size = check_size("batch_size", batch_size)

    def read(path: tf.Tensor) -> tf.data.Dataset:
        batches = tf.data.TFRecordDataset(path, _compression(path)).batch(batch_size)
        if features:
            batches = batches.map(lambda records: tf.io.parse_example(records, dict(features)))
        return batches.prefetch(2)

    return read


def text_read_fn(batch_size: int) -> Callable[[tf.Tensor], tf.data.Dataset]:
    """Returns a `read_fn` that batches a file's lines."""
    batch_size = check_size("batch_size", batch_size)
    return lambda path: (
        tf.data.TextLineDataset(path, _compression(path)).batch(batch_size).prefetch(2)
    )


def _compression(path: tf.Tensor) -> tf.Tensor:
    """Returns TensorFlow's name for the file's compression, judged by the end of its path."""
    return tf.where(tf.strings.regex_full_match(path, r"(?i).*\.gz"), "GZIP", "")


def is_data(name: str) -> bool:
    """Returns whether a file or folder of this name, found by a search, holds data.

    Hidden files do not, nor do the markers and unfinished files that Hadoop, Spark and Hive leave.
    """
    return not name.startswith((".", "_", "~$")) and not name.endswith(_NOT_DATA)
