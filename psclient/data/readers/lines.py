"""Reads the lines of a `FileShard`, many at a time. Such a vector of lines is called a *chunk*."""

from __future__ import annotations

import tensorflow as tf

from psclient.clusters import file_bytes
from psclient.data.readers.file_shards import WHOLE_FILE, FileShard
from psclient.data.readers.storage import Storage, compression_type
from psclient.tfcompat.data import dataset_steps

_CHUNK_LINES = 1024
_BLOCK_BYTES = 1 << 20


def whole_file_lines(shard: FileShard) -> tf.data.Dataset:
    """Returns the lines of a shard that is a whole file, one by one, with every CR removed."""
    return tf.data.TextLineDataset(shard.path, compression_type(shard.storage))


def line_chunks(shard: FileShard, ranges: bool) -> tf.data.Dataset:
    """Returns the chunks of a shard, which may be a range if `ranges` is set. Some may be empty."""
    whole = whole_file_lines(shard).batch(_CHUNK_LINES)
    if not ranges:
        return whole
    return tf.cond(shard.end == WHOLE_FILE, lambda: whole, lambda: _range_chunks(shard))


def lines_before(shard: FileShard) -> tf.Tensor:
    """Counts the lines of the file that come before a shard, by reading them."""

    def add(count: tf.Tensor, block: tf.Tensor) -> tf.Tensor:
        return count + tf.math.count_nonzero(tf.io.decode_raw(block, tf.uint8) == ord("\n"))

    zero = tf.zeros([], tf.int64)
    return _blocks_from_the_start(shard, zero, shard.start).reduce(zero, add)


def _range_chunks(shard: FileShard) -> tf.data.Dataset:
    """Splits a range into lines just as `whole_file_lines` would."""
    cr_becomes = tf.where(shard.storage == int(Storage.CR_LINES), "\n", "")

    def split(begun: tf.Tensor, block: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # The empty block at the end finishes a last line that has no line end.
        text = tf.where((block == "") & (begun != ""), "\n", block)
        lines = tf.strings.split(begun + tf.strings.regex_replace(text, "\r", cr_becomes), "\n")
        return lines[-1], lines[:-1]

    blocks = _blocks(shard).concatenate(tf.data.Dataset.from_tensors(""))
    return dataset_steps.scan(blocks, tf.constant(""), split)


def _blocks(shard: FileShard) -> tf.data.Dataset:
    """Returns the bytes of a range in blocks. Only psclient's own servers can seek to its start."""
    file_bytes.enable()  # for when the client itself reads a shard

    def read(offset: tf.Tensor) -> tf.Tensor:
        arguments = [shard.path, offset, tf.minimum(shard.end - offset, _BLOCK_BYTES)]
        block = tf.raw_ops.PyFunc(input=arguments, token=file_bytes.TOKEN, Tout=[tf.string])[0]
        return tf.ensure_shape(block, [])

    def blocks(attempts_that_worked: tf.Tensor) -> tf.data.Dataset:
        return tf.cond(
            attempts_that_worked > 0,
            lambda: dataset_steps.map_(
                tf.data.Dataset.range(shard.start, shard.end, _BLOCK_BYTES), read
            ),
            lambda: _blocks_from_the_start(shard, shard.start, shard.end),
        )

    # The op fails on a plain server. A read of no bytes can fail for no other reason.
    attempt = dataset_steps.map_(tf.data.Dataset.from_tensors(shard.end), read).ignore_errors()
    results = attempt.concatenate(tf.data.Dataset.from_tensors("")).batch(2)
    return dataset_steps.flat_map(results, lambda both: blocks(tf.size(both) - 1))


def _blocks_from_the_start(shard: FileShard, start: tf.Tensor, end: tf.Tensor) -> tf.data.Dataset:
    """Returns the bytes between two offsets in blocks, and reads through all that comes before."""
    # This op gives whole blocks only. So it begins early if it can, which costs no second pass.
    surplus = (start - end) % _BLOCK_BYTES
    early = start >= surplus
    first = tf.where(early, start - surplus, start + _BLOCK_BYTES - surplus)

    def records(size: tf.Tensor | int, begin: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
        footer = tf.maximum(shard.size - stop, 0)
        return tf.data.FixedLengthRecordDataset(shard.path, size, begin, footer)

    def trim(index: tf.Tensor, block: tf.Tensor) -> tf.Tensor:
        dropped = tf.where(early & (index == 0), surplus, 0)
        return tf.strings.substr(block, dropped, _BLOCK_BYTES - dropped)

    short = records(tf.maximum(first - start, 1), start, tf.maximum(first, start))
    whole = records(_BLOCK_BYTES, first, end).take((end - first) // _BLOCK_BYTES)
    return short.take(tf.cast(~early, tf.int64)).concatenate(whole.enumerate().map(trim))
