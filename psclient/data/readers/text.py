"""The format of `from_text`, in which a record is a line."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from psclient.data.readers import lines
from psclient.data.readers.file_shards import FileShard, check_heads
from psclient.data.readers.storage import refuse_other_kinds, storage_of


class TextFormat:
    """The `FileFormat` of text files."""

    def __init__(self, paths: list[str], batch_size: int, compression: str | None) -> None:
        self.files: Sequence[FileShard] = [
            FileShard(path, int(storage_of(path, compression))) for path in paths
        ]
        self._batch_size = batch_size
        if compression is None:
            check_heads(self.files, refuse_other_kinds)

    def record_bytes(self, head: bytes) -> int:
        return line_bytes(head)

    def record_start(self, data: bytes) -> int | None:
        return data.find(b"\n") + 1 or None

    def read(self, shard: FileShard, ranges: bool) -> tf.data.Dataset:
        if not ranges:
            return lines.whole_file_lines(shard).batch(self._batch_size).prefetch(2)
        chunks = lines.line_chunks(shard, ranges).filter(lambda chunk: tf.size(chunk) > 0)
        return chunks.rebatch(self._batch_size).prefetch(2)


def line_bytes(head: bytes) -> int:
    """Returns the average length of the lines in `head`."""
    return len(head) // max(1, head.count(b"\n"))
