"""Shards and read functions for files and arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient import paths
from psclient.units import check_count

_SHARDS = 32
_SHARD_BYTES = 16 << 20


def matching(pattern: str | os.PathLike[str]) -> list[str]:
    """The files, in order, by paths that hold on a worker with another working directory."""
    text = paths.absolute(pattern)
    try:
        found = [text] if tf.io.gfile.exists(text) else tf.io.gfile.glob(text)
    except tf.errors.NotFoundError:
        found = []
    files = sorted(path for path in found if not tf.io.gfile.isdir(path))
    if not files:
        hint = " It matches only directories: add /* to it." if found else ""
        raise FileNotFoundError(f"No file matches {text}.{hint}")
    return files


def record_reader(
    batch_size: int, features: Mapping[str, Any] | None
) -> Callable[[tf.Tensor], tf.data.Dataset]:
    check_count("batch_size", batch_size)

    def read(path: tf.Tensor) -> tf.data.Dataset:
        batches = tf.data.TFRecordDataset(path, _compression(path)).batch(batch_size)
        if features:
            batches = batches.map(lambda records: tf.io.parse_example(records, dict(features)))
        return batches.prefetch(2)

    return read


def line_reader(batch_size: int) -> Callable[[tf.Tensor], tf.data.Dataset]:
    check_count("batch_size", batch_size)
    return lambda path: (
        tf.data.TextLineDataset(path, _compression(path)).batch(batch_size).prefetch(2)
    )


def _compression(path: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.strings.regex_full_match(path, r"(?i).*\.gz"), "GZIP", "")


def split(arrays: Any, batch_size: int, shard_size: int | None) -> list[Any]:
    """Views of consecutive rows."""
    check_count("batch_size", batch_size)
    arrays = _as_numpy(arrays)
    leaves = tf.nest.flatten(arrays)
    lengths = {len(leaf) if leaf.ndim else None for leaf in leaves}
    if len(lengths) != 1 or not all(lengths):
        shapes = [leaf.shape for leaf in leaves]
        raise ValueError(f"The arrays must have one length above 0, but their shapes are {shapes}.")
    rows = len(leaves[0])
    if shard_size is None:
        shards = max(_SHARDS, sum(leaf.nbytes for leaf in leaves) / _SHARD_BYTES)
        shard_size = batch_size * math.ceil(rows / batch_size / shards)
    check_count("shard_size", shard_size)
    return [
        tf.nest.map_structure(lambda leaf, at=at: leaf[at : at + shard_size], arrays)
        for at in range(0, rows, shard_size)
    ]


def read_rows(batch_size: int, shard: Any) -> tf.data.Dataset:
    """Slices whole batches, which is far quicker than joining single rows."""
    rows = tf.shape(tf.nest.flatten(shard)[0], tf.int64)[0]
    starts = tf.data.Dataset.range(0, rows, batch_size)
    return starts.map(lambda at: tf.nest.map_structure(lambda x: x[at : at + batch_size], shard))


def _as_numpy(arrays: Any) -> Any:
    if isinstance(arrays, Mapping):
        return {key: _as_numpy(part) for key, part in arrays.items()}
    return map_tuple(_as_numpy, arrays) if isinstance(arrays, tuple) else np.asarray(arrays)


def map_tuple(fn: Callable[[Any], Any], parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """A named tuple stays one."""
    return getattr(type(parts), "_make", tuple)(map(fn, parts))
