"""Splits arrays in memory into shards, and reads them, for `ShardedDataset.from_arrays`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.data_record import DataSource
from psclient.data.shard_layout import Reading, ShardLayout
from psclient.tfcompat.data.dataset_steps import untuned
from psclient.units import check_count, check_size

# By default there are about this many shards, or more if one would be larger than this size.
_DEFAULT_SHARDS = 32
_DEFAULT_SHARD_BYTES = 16 << 20


def array_layout(arrays: Any, batch_size: int, shard_size: int | None) -> ShardLayout:
    """Returns shards of consecutive rows. They are views, so only mixing copies them."""
    batch_size = check_size("batch_size", batch_size)
    arrays = map_items(np.asarray, arrays)
    leaves = tf.nest.flatten(arrays)
    lengths = {len(leaf) if leaf.ndim else None for leaf in leaves}
    if len(lengths) != 1 or not all(lengths):
        shapes = [leaf.shape for leaf in leaves]
        raise ValueError(f"The arrays must have one length above 0, but their shapes are {shapes}.")
    rows = len(leaves[0])
    if shard_size is None:
        shards = max(_DEFAULT_SHARDS, sum(leaf.nbytes for leaf in leaves) / _DEFAULT_SHARD_BYTES)
        shard_size = batch_size * math.ceil(rows / batch_size / shards)
    shard_size = check_count("shard_size", shard_size)
    shards = [
        tf.nest.map_structure(operator.itemgetter(slice(start, start + shard_size)), arrays)
        for start in range(0, rows, shard_size)
    ]

    def load(reading: Reading) -> Any:
        if reading.seed is None:
            return shards[reading.shards[0]]
        indexes = [
            np.arange(n * shard_size, min(rows, (n + 1) * shard_size)) for n in reading.shards
        ]
        order = np.random.RandomState(reading.seed).permutation(np.concatenate(indexes))
        return tf.nest.map_structure(lambda leaf: leaf[order], arrays)

    source = DataSource("from_arrays", batch_size, {}, (), "rows", rows, min(rows, shard_size))
    return ShardLayout(shards, source, load)


@tf.autograph.experimental.do_not_convert
def read_rows(batch_size: int, shard: Any) -> tf.data.Dataset:
    """Returns a dataset of the batches of one shard.

    It slices whole batches, which is far quicker than joining single rows. A tuned iterator
    can take seconds to be freed, during which its worker runs no step.
    """
    batch_size = int(batch_size)
    shard = tf.nest.map_structure(tf.convert_to_tensor, shard)
    rows = tf.shape(tf.nest.flatten(shard)[0], tf.int64)[0]
    starts = untuned(tf.data.Dataset.range(0, rows, batch_size))
    return starts.map(
        lambda start: tf.nest.map_structure(lambda x: x[start : start + batch_size], shard)
    )


def map_items(fn: Callable[[Any], Any], value: Any) -> Any:
    """Applies `fn` to each item within tuples and dicts. A named tuple keeps its type."""
    if isinstance(value, Mapping):
        return {key: map_items(fn, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map_items(fn, item) for item in value)
    return fn(value)
