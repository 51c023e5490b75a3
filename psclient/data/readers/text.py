"""The format of `from_text`, in which a record is a line."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from psclient.data.readers import lines
from psclient.data.readers.file_shards import WHOLE_FILE, FileShard, RecordStart
from psclient.data.readers.files import File
from psclient.data.readers.records import RecordFormat, ShardTensors, by_python
from psclient.data.readers.storage import refuse_other_kinds
from psclient.tfcompat.data import dataset_steps


class TextFormat(RecordFormat):
    """The `FileFormat` of text files. Python seeks, and sees a cut in gzip, as no op does."""

    def inspect(self, files: Sequence[File]) -> tuple[list[FileShard], RecordStart]:
        check = refuse_other_kinds if self._compression is None else lambda name, head: None
        return self._checked(files, check), lambda data: data.find(b"\n") + 1 or None

    def batches(self, shard: ShardTensors) -> tf.data.Dataset:
        whole = tf.data.TextLineDataset(shard.path, shard.compression).batch(1024)
        whole = dataset_steps.map_(whole, lambda each: tf.strings.reduce_join(each + "\n"))
        plain = tf.cond(shard.end == WHOLE_FILE, lambda: whole, lambda: _line_blocks(shard))
        blocks = by_python(lines.line_blocks, shard, plain)
        split = dataset_steps.map_(blocks, lambda block: tf.strings.split(block, "\n")[:-1])
        return split.rebatch(self._batch_size)


def _line_blocks(shard: ShardTensors) -> tf.data.Dataset:
    """Does what `lines.line_blocks` does for a range, by reading through all that comes before."""

    def blocks(size: tf.Tensor | int, start: tf.Tensor, end: tf.Tensor) -> tf.data.Dataset:
        size = tf.maximum(tf.cast(size, tf.int64), 1)
        found = tf.data.FixedLengthRecordDataset(shard.path, size, start, shard.size - end)
        return found.take((end - start) // size)

    def whole_lines(begun: tf.Tensor, block: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        tf.debugging.Assert(
            tf.strings.length(begun) <= lines.LONGEST_LINE, [f"It {lines.TOO_LONG}"]
        )
        # The empty block at the end finishes a last line that has no line end.
        block = tf.where((block == "") & (begun != ""), "\n", block)
        block = tf.strings.regex_replace(block, "\r", "")
        rest = tf.strings.split(block, "\n")[-1]
        ended = tf.strings.substr(block, 0, tf.strings.length(block) - tf.strings.length(rest))
        return tf.cond(ended == "", lambda: (begun + rest, ended), lambda: (rest, begun + ended))

    cut = shard.start + (shard.end - shard.start) % lines.BLOCK_BYTES
    found = blocks(cut - shard.start, shard.start, cut).concatenate(
        blocks(lines.BLOCK_BYTES, cut, shard.end)
    )
    found = found.concatenate(tf.data.Dataset.from_tensors(""))
    return dataset_steps.scan(found, tf.constant(""), whole_lines).filter(lambda text: text != "")
