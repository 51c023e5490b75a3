"""Splits arrays in memory into shards, and reads them, for `ShardedDataset.from_arrays`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.column_groups import ColumnGroups
from psclient.data.data_record import DataSource
from psclient.data.shard_layout import Reading, ShardLayout
from psclient.tfcompat.data.dataset_steps import map_, untuned
from psclient.units import check_count, check_size

# By default there are about this many shards, or more if one would be larger than this size.
_DEFAULT_SHARDS = 32
_DEFAULT_SHARD_BYTES = 16 << 20


def array_layout(arrays: Any, batch_size: int, shard_size: int | None) -> tuple[ShardLayout, Any]:
    """Returns shards of consecutive rows, which are views, and their `read_fn`."""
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

    groups = ColumnGroups(tf.nest.map_structure(_spec_of, arrays))

    def load(reading: Reading) -> tuple[Any, ...]:
        bounds = [(n * shard_size, min(rows, (n + 1) * shard_size)) for n in reading.shards]
        order: Any = slice(*bounds[0])
        if reading.seed is not None:
            indexes = np.concatenate([np.arange(*each) for each in bounds])
            order = np.random.RandomState(reading.seed).permutation(indexes)
        count = sum(end - start for start, end in bounds)
        return np.int64(count), *(block[0] for block in groups.joined(leaves, order, count))

    source = DataSource("from_arrays", batch_size, {}, (), "rows", rows, min(rows, shard_size))
    return ShardLayout(shards, source, load), functools.partial(_read_rows, groups, batch_size)


def _spec_of(array: np.ndarray) -> tf.TensorSpec:
    try:
        dtype = tf.as_dtype(array.dtype)
    except TypeError:
        raise ValueError(f"A tensor cannot hold an array of type {array.dtype}.") from None
    return tf.TensorSpec([None, *array.shape[1:]], dtype)


@tf.autograph.experimental.do_not_convert
def _read_rows(groups: ColumnGroups, size: int, shard: Sequence[tf.Tensor]) -> tf.data.Dataset:
    """Returns a dataset of the batches of one shard.

    It slices whole batches, which is far quicker than joining single rows. A tuned iterator
    can take seconds to be freed, during which its worker runs no step.
    """
    count, *parts = shard
    starts = untuned(tf.data.Dataset.range(0, count, size))
    return map_(starts, lambda start: groups.cut(parts, count, slice(start, start + size)))


def map_items(fn: Callable[[Any], Any], value: Any) -> Any:
    """Applies `fn` to each item within tuples and dicts. A named tuple keeps its type."""
    if isinstance(value, Mapping):
        return {key: map_items(fn, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map_items(fn, item) for item in value)
    return fn(value)
