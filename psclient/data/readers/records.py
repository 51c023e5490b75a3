"""The base of the formats whose records TensorFlow's ops read, so that plain servers can too."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.cluster import python_readers
from psclient.data.readers import lines
from psclient.data.readers.file_shards import WHOLE_FILE, FileShard, RangedFormat
from psclient.data.readers.files import File
from psclient.data.readers.python_source import PickledShard, python_read_fn
from psclient.data.readers.storage import Storage
from psclient.data.shard_layout import ShardLayout
from psclient.graphs.dataset_orders import OWN_SCOPE
from psclient.tfcompat.data import dataset_steps

_BUFFER_RECORDS, _BUFFER_BYTES = 1 << 16, 16 << 20  # positions count on these
_COMPRESSION = {Storage.GZIP: "GZIP", Storage.ZLIB: "ZLIB"}


class ShardTensors(NamedTuple):
    """A `FileShard` as tensors. The end of a compressed one is always `WHOLE_FILE`."""

    path: Any
    compression: Any
    pickled: Any
    start: Any
    end: Any
    size: Any


class RecordFormat(RangedFormat):
    """A `FileFormat` in which a batch is a vector of strings."""

    @abc.abstractmethod
    def batches(self, shard: ShardTensors) -> tf.data.Dataset:
        """Returns the batches of one shard."""

    def divide(self, files: Sequence[File], range_bytes: int | None) -> ShardLayout:
        layout = super().divide(files, range_bytes)
        whole: set[tuple[str, int, int]] = set()  # the name, size and time of each that has passed

        def check(index: int) -> Iterator[bytes]:
            """Decompresses a file, since TensorFlow takes one that was cut for a shorter one."""
            if (shard := layout.shards[index]).storage in _COMPRESSION:
                status = shard.file.system.get_file_info(shard.file.path)
                if (key := (shard.file.name, status.size, status.mtime_ns)) not in whole:
                    yield from lines.byte_blocks(shard)
                    whole.add(key)

        layout.check = check if any(s.storage in _COMPRESSION for s in layout.shards) else None
        return layout

    def parsed(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        return batches

    def pack(self, shards: list[FileShard], seed: int | None) -> Any:
        fields = np.empty((len(ShardTensors._fields), len(shards)), object)
        for index, shard in enumerate(shards):
            compression = _COMPRESSION.get(shard.storage, "")
            texts = shard.file.name, compression, PickledShard(shard).pickled
            fields[:, index] = (
                *texts,
                shard.start,
                WHOLE_FILE if compression else shard.end,
                shard.size,
            )
        tensors = ShardTensors(*fields[:3], *fields[3:].astype(np.int64))
        return (tensors,) if seed is None else (tensors, seed)

    def read_fn(self) -> Callable[[Any], tf.data.Dataset]:
        as_is = tf.autograph.experimental.do_not_convert

        @as_is
        def read(packed: Any) -> tf.data.Dataset:
            shards, *seed = packed
            each = tf.data.Dataset.from_tensor_slices(shards)
            count = tf.maximum(tf.size(shards.path, tf.int64), 1)
            if seed:
                batches = self._mixed(
                    each.interleave(as_is(lambda shard: self.batches(shard)), count), *seed
                )
            else:
                batches = dataset_steps.flat_map(each, self.batches)
            return dataset_steps.untuned(self.parsed(batches).prefetch(2))

        return read

    def _mixed(self, records: tf.data.Dataset, seed: tf.Tensor) -> tf.data.Dataset:
        """Mixes batches of records in a buffer, whose size follows from the first of them."""

        def shuffled(first: tf.Tensor) -> tf.data.Dataset:
            each = tf.reduce_mean(tf.cast(tf.strings.length(first), tf.int64)) + 1
            size = tf.clip_by_value(_BUFFER_BYTES // each, 1, _BUFFER_RECORDS)
            with tf.name_scope(OWN_SCOPE):
                return dataset_steps.shuffle(records.unbatch(), size, seed).batch(self._batch_size)

        return dataset_steps.flat_map(records.take(1), shuffled)


def by_python(
    read: Callable[[FileShard], Iterator[bytes]], shard: ShardTensors, plain: tf.data.Dataset
) -> tf.data.Dataset:
    """Returns the strings that `read` yields, or else `plain` on a server that has no Python."""

    def arrays(shard: FileShard) -> Iterator[list[np.ndarray]]:
        return ([np.array([text], object)] for text in read(shard))

    texts = python_read_fn(arrays, [tf.string])(shard.pickled)
    texts = dataset_steps.map_(texts, lambda text: tf.reshape(text, []))
    return tf.cond(python_readers.are_enabled(), lambda: texts, lambda: plain)
