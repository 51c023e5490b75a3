"""Turns each kind of input of `predict_to_parquet` into shards, since a file is part of a shard."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.client import Client, internals_of
from psclient.data.dataset_internals import DatasetInternals
from psclient.data.shard_layout import Layouts, ShardLayout
from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.graphs.packing import parse_tensor
from psclient.keras import arguments
from psclient.keras.array_batches import DEFAULT_BATCH_SIZE, numpy_rows
from psclient.keras.batch_sources import make_source
from psclient.kinds import Structure
from psclient.rpc import tensors
from psclient.tfcompat.data.dataset_steps import untuned

SHARD_BYTES = 16 << 20
"""The most inputs that the client sends to a worker at once."""

_TEXT_BYTES = 64  # what Python needs for a serialized tensor, beside its content


def datasets_of(
    client: Client, data: Any, batch_size: int | None
) -> Generator[DatasetInternals, None, None]:
    """Yields some datasets that together have the batches of `data` in order.

    What only the client can read is cut into several, each with a shard for each worker.
    """
    workers = max(1, len(internals_of(client).membership.of_job("worker")))
    if isinstance(data, Mapping):  # Keras refuses pandas's columns of strings
        data = {name: c.to_numpy() if hasattr(c, "to_numpy") else c for name, c in data.items()}
    if rows := numpy_rows(data):  # Keras would round a kept column of float64
        size = arguments.check_batch_size("batch_size", batch_size) or DEFAULT_BATCH_SIZE
        shards = max(workers, tensors.size_in(data) / SHARD_BYTES)
        shard_size = size * math.ceil(rows / size / shards)
        arrays = (tuple(data),) if isinstance(data, tuple | list) else data
        data = ShardedDataset.from_arrays(arrays, size, shard_size=shard_size)
    if isinstance(data, ShardedDataset):
        yield dataset_internals(data).unshuffled_copy()
        return
    source = make_source(client, data, batch_size=batch_size, steps=("steps", None))
    read, reader = functools.partial(_read, source.element_spec), None
    try:
        batches = source.read_in_client()
        while shards_of_texts := _next_shards(batches, workers):
            layout = ShardLayout(shards_of_texts, load=lambda r: shards_of_texts[r.shards[0]])
            dataset = DatasetInternals(Layouts(layout), read, False, 0)
            dataset.reader = reader = reader or dataset.reader
            yield dataset
            shards_of_texts.clear()
    finally:
        source.stop_reading()


def _next_shards(batches: Iterator[Structure], count: int) -> list[np.ndarray]:
    """Returns up to `count` shards, each with a row of serialized tensors for each batch."""
    rows, size = [], 0
    while size < count * SHARD_BYTES and (batch := next(batches, None)) is not None:
        flat = tf.nest.flatten(batch, expand_composites=True)
        rows.append([tensors.encode(tensor) for tensor in flat if tensor is not None])
        size += sum(len(text) + _TEXT_BYTES for text in rows[-1])
    return np.array_split(np.array(rows, object), min(count, len(rows))) if rows else []


@tf.autograph.experimental.do_not_convert
def _read(spec: Structure, shard: tf.Tensor) -> tf.data.Dataset:
    specs = tf.nest.flatten(spec, expand_composites=True)

    @tf.autograph.experimental.do_not_convert
    def parse(row: tf.Tensor) -> Structure:
        flat = [*map(parse_tensor, tf.unstack(row, len(specs)), specs)]
        return tf.nest.pack_sequence_as(spec, flat, expand_composites=True)

    return untuned(tf.data.Dataset.from_tensor_slices(shard)).map(parse)
