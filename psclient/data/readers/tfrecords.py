"""The format of `from_tfrecords`.

A record is stored as its length in eight bytes, a checksum of those, its bytes, and their checksum.
That first checksum is how the start of a record is found in the middle of a file.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.readers.file_shards import WHOLE_FILE, FileShard, check_heads
from psclient.data.readers.storage import compression_type, refuse_other_kinds, storage_of

_LENGTH_BYTES, _HEADER_BYTES, _FRAME_BYTES = 8, 12, 16
_CRC32C_POLYNOMIAL = np.uint32(0x82F63B78)
_CHECKSUM_OFFSET = np.uint32(0xA282EAD8)
_MISPLACED_END = (
    "A record seems to hold other TFRecords, so this file cannot be cut into ranges. Read it with "
    "ShardedDataset.from_files."
)


class TFRecordFormat:
    """The `FileFormat` of TFRecord files. It parses the records if `features` is given."""

    def __init__(
        self,
        paths: list[str],
        batch_size: int,
        features: Mapping[str, Any] | None,
        compression: str | None,
    ) -> None:
        self.files: Sequence[FileShard] = [
            FileShard(path, int(storage_of(path, compression))) for path in paths
        ]
        self._batch_size = batch_size
        self._features = dict(features or {})
        check_heads(self.files, self._check_head)

    def record_bytes(self, head: bytes) -> int:
        return int.from_bytes(head[:_LENGTH_BYTES], "little") + _FRAME_BYTES

    def record_start(self, data: bytes) -> int | None:
        if len(data) < _HEADER_BYTES:
            return None
        headers = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, "u1"), _HEADER_BYTES)
        # The high bytes of a length are zero, which rules out most offsets at once.
        offsets = np.flatnonzero((headers[:, 5] | headers[:, 6] | headers[:, 7]) == 0)
        candidates = headers[offsets]
        stored = np.ascontiguousarray(candidates[:, _LENGTH_BYTES:]).view("<u4")[:, 0]
        found = offsets[_checksums(candidates[:, :_LENGTH_BYTES]) == stored]
        return int(found[0]) if found.size else None

    def read(self, shard: FileShard, ranges: bool) -> tf.data.Dataset:
        compression = compression_type(shard.storage)
        if ranges:
            batches = _until_end(_records_from_start(shard, compression), shard, self._batch_size)
        else:
            batches = tf.data.TFRecordDataset(shard.path, compression).batch(self._batch_size)
        if self._features:
            batches = batches.map(lambda records: tf.io.parse_example(records, self._features))
        return batches.prefetch(2)

    def _check_head(self, path: str, head: bytes) -> None:
        if self.record_start(head[:_HEADER_BYTES]) is None:  # a length may look like anything
            refuse_other_kinds(path, head)


def _checksums(rows: np.ndarray) -> np.ndarray:
    """Returns the checksum that a TFRecord file holds for each row of bytes."""
    crc = np.full(len(rows), 0xFFFFFFFF, np.uint32)
    for column in rows.T:
        crc ^= column
        for _ in range(8):
            crc = (crc >> 1) ^ ((crc & 1) * _CRC32C_POLYNOMIAL)
    return ((~crc >> 15) | (~crc << 17)) + _CHECKSUM_OFFSET


def _records_from_start(shard: FileShard, compression: tf.Tensor) -> tf.data.Dataset:
    """Returns the records from a shard's start to the end of its file."""
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=shard.path[None],
        compression_type=compression,
        buffer_size=1 << 18,
        byte_offsets=shard.start[None],
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def _until_end(records: tf.data.Dataset, shard: FileShard, batch_size: int) -> tf.data.Dataset:
    """Batches those of the `records` that lie within the shard."""
    end = tf.where(shard.end == WHOLE_FILE, tf.int64.max, shard.end)

    def keep(offset: tf.Tensor, batch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        sizes = tf.cast(tf.strings.length(batch), tf.int64) + _FRAME_BYTES
        ends = offset + tf.cumsum(sizes)
        within = ends - sizes < end
        tf.debugging.Assert(~tf.reduce_any(within & (ends > end)), [_MISPLACED_END])
        return ends[-1], batch[: tf.math.count_nonzero(within)]

    batches = records.batch(batch_size).scan(shard.start, keep)
    return batches.take_while(lambda batch: tf.size(batch) > 0)
