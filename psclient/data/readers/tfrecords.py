"""The format of `from_tfrecords`.

A record is stored as its length in eight bytes, a checksum of those, its bytes, and their checksum.
That first checksum is how the start of a record is found in the middle of a file.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.readers import lines
from psclient.data.readers.file_shards import WHOLE_FILE, FileShard, RecordStart
from psclient.data.readers.files import File
from psclient.data.readers.records import RecordFormat, ShardTensors, by_python
from psclient.data.readers.storage import refuse_other_kinds

_LENGTH_BYTES, _HEADER_BYTES, _FRAME_BYTES = 8, 12, 16
_CRC32C_POLYNOMIAL = np.uint32(0x82F63B78)
_CHECKSUM_OFFSET = np.uint32(0xA282EAD8)
_MISPLACED_END = (
    "A record seems to hold other TFRecords, so this file cannot be cut into ranges. Read it with "
    "ShardedDataset.from_files."
)


class TFRecordFormat(RecordFormat):
    """The `FileFormat` of TFRecord files. It parses the records if `features` is given."""

    def __init__(
        self, batch_size: int, features: Mapping[str, Any] | None, compression: str | None
    ) -> None:
        super().__init__("from_tfrecords", batch_size, compression)
        self._features = dict(features or {})

    def inspect(self, files: Sequence[File]) -> tuple[list[FileShard], RecordStart]:
        return self._checked(files, _check_head), _record_start

    def record_bytes(self, head: bytes) -> int:
        return int.from_bytes(head[:_LENGTH_BYTES], "little") + _FRAME_BYTES

    def batches(self, shard: ShardTensors) -> tf.data.Dataset:
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=shard.path[None],
            compression_type=shard.compression,
            buffer_size=1 << 18,
            byte_offsets=shard.start[None],
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        none = tf.data.Dataset.from_tensors("").take(0)
        # TensorFlow takes a compressed file that was cut between two records for a shorter one.
        checked = records.concatenate(by_python(_check_to_the_end, shard, none))
        records = tf.cond(shard.compression == "", lambda: records, lambda: checked)
        batches = records.batch(self._batch_size)
        return tf.cond(shard.end == WHOLE_FILE, lambda: batches, lambda: _within(batches, shard))

    def parsed(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        features = self._features
        return (
            batches.map(lambda batch: tf.io.parse_example(batch, features)) if features else batches
        )


def _check_head(path: str, head: bytes) -> None:
    if _record_start(head[:_HEADER_BYTES]) is None:  # a length may look like anything
        refuse_other_kinds(path, head)


def _check_to_the_end(shard: FileShard) -> Iterator[bytes]:
    return (block for block in lines.byte_blocks(shard) if not block)


def _record_start(data: bytes) -> int | None:
    if len(data) < _HEADER_BYTES:
        return None
    headers = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, "u1"), _HEADER_BYTES)
    # The high bytes of a length are zero, which rules out most offsets at once.
    offsets = np.flatnonzero((headers[:, 5] | headers[:, 6] | headers[:, 7]) == 0)
    candidates = headers[offsets]
    stored = np.ascontiguousarray(candidates[:, _LENGTH_BYTES:]).view("<u4")[:, 0]
    found = offsets[_checksums(candidates[:, :_LENGTH_BYTES]) == stored]
    return int(found[0]) if found.size else None


def _checksums(rows: np.ndarray) -> np.ndarray:
    """Returns the checksum that a TFRecord file holds for each row of bytes."""
    crc = np.full(len(rows), 0xFFFFFFFF, np.uint32)
    for column in rows.T:
        crc ^= column
        for _ in range(8):
            crc = (crc >> 1) ^ ((crc & 1) * _CRC32C_POLYNOMIAL)
    return ((~crc >> 15) | (~crc << 17)) + _CHECKSUM_OFFSET


def _within(batches: tf.data.Dataset, shard: ShardTensors) -> tf.data.Dataset:
    """Keeps those records that begin before the shard's end."""

    def keep(offset: tf.Tensor, batch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        sizes = tf.cast(tf.strings.length(batch), tf.int64) + _FRAME_BYTES
        ends = offset + tf.cumsum(sizes)
        within = ends - sizes < shard.end
        tf.debugging.Assert(~tf.reduce_any(within & (ends > shard.end)), [_MISPLACED_END])
        return ends[-1], batch[: tf.math.count_nonzero(within)]

    return batches.scan(shard.start, keep).take_while(lambda batch: tf.size(batch) > 0)
