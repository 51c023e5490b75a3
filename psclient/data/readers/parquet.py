"""Divides Parquet files into shards, and cuts the blocks that a worker reads into batches.

Python is slow for each batch and slower still for each string. So the worker's Python passes on a
*block* of many batches as a few flat arrays, which `parquet_blocks` describes, and TensorFlow's ops
do the rest. This module imports pyarrow only when it is used.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from psclient.data.data_record import DataSource
from psclient.data.readers.labels import Label, label_splitter
from psclient.data.readers.python_source import PickledShard, python_read_fn
from psclient.tfcompat.data import dataset_steps
from psclient.units import check_size

if TYPE_CHECKING:
    from psclient.data.readers.parquet_columns import Column

# Small row groups share a shard until it has so many rows, or this share of its file. Positions in
# checkpoints count these shards, so other numbers would refuse to resume in the middle of an epoch.
_SHARD_ROWS = 1 << 16
_SHARDS_PER_FILE = 16


def shards_and_read_fn(
    pattern: Any, batch_size: int, columns: Any, label: Label
) -> tuple[list[PickledShard], Callable[[Any], tf.data.Dataset], DataSource]:
    """Reads the files' footers, and returns the shards, their `read_fn` and what is known."""
    if not importlib.util.find_spec("pyarrow"):
        raise ImportError(
            "from_parquet needs pyarrow, here and on the workers: pip install 'psclient[parquet]'."
        )
    from psclient.data.readers import parquet_blocks, parquet_columns, parquet_files

    batch_size = check_size("batch_size", batch_size)
    files = parquet_files.find(pattern)
    footers = parquet_files.read_footers(files)
    chosen = parquet_columns.choose(columns, files, footers)
    split_label = label_splitter(label, [column.name for column in chosen])
    shards = [
        parquet_blocks.RowGroups(file, groups, sum(footer.group_rows), len(footer.group_rows))
        for file, footer in zip(files, footers, strict=True)
        for groups in _group_ranges(footer.group_rows, batch_size)
    ]
    read_blocks = python_read_fn(
        functools.partial(parquet_blocks.read, chosen, batch_size),
        parquet_blocks.block_dtypes(chosen),
    )

    @tf.autograph.experimental.do_not_convert
    def cut(*block: tf.Tensor) -> tf.data.Dataset:
        return _batches(chosen, split_label, block)

    keys = [(s.file.name, s.groups.start, s.groups.stop, *s.file.folders.values()) for s in shards]
    sizes = {file.name: file.size for file in files}
    source = DataSource("from_parquet", batch_size, files=sizes, shard_keys=keys)
    pickled = [PickledShard(shard, str(shard)) for shard in shards]

    def read(shard: Any) -> tf.data.Dataset:
        blocks = dataset_steps.map_(read_blocks(shard), cut).prefetch(1)
        return dataset_steps.untuned(dataset_steps.flat_map(blocks, lambda batches: batches))

    return pickled, read, source


def _group_ranges(group_rows: Sequence[int], batch_size: int) -> Iterator[range]:
    """Yields the row groups of each shard of one file. A file with none has one empty shard."""
    enough = max(batch_size, min(_SHARD_ROWS, sum(group_rows) // _SHARDS_PER_FILE))
    first = rows = 0
    for stop, count in enumerate(group_rows[:-1], 1):
        if (rows := rows + count) >= enough:
            yield range(first, stop)
            first, rows = stop, 0
    yield range(first, len(group_rows))


def _batches(
    columns: Sequence[Column], split_label: Callable[[Any], Any], block: Sequence[tf.Tensor]
) -> tf.data.Dataset:
    """Returns the batches of one block."""
    for tensor in block:
        tensor.set_shape([None])
    shape, arrays = tf.ensure_shape(block[0], [2]), iter(block[1:])
    dense, ragged = {}, {}
    for column in columns:
        splits = [next(arrays) for _ in range(column.depth)]
        values = next(arrays)
        if column.dtype == tf.string:
            values = tf.strings.substr(values, next(arrays), next(arrays))
            values = values[:-1] if splits else values
        if splits:
            ragged[column.name] = tf.RaggedTensor.from_nested_row_splits(
                values, splits, None, False
            )
        else:
            dense[column.name] = tf.reshape(values, shape)
    if not ragged:  # then no function has to run for each batch
        return tf.data.Dataset.from_tensor_slices(split_label(dense))

    @tf.autograph.experimental.do_not_convert
    def add_lists(start: tf.Tensor, batch: dict[str, Any]) -> Any:
        lists = {name: rows[start : start + shape[1]] for name, rows in ragged.items()}
        return split_label({column.name: (batch | lists)[column.name] for column in columns})

    starts = tf.range(shape[0]) * shape[1]
    return tf.data.Dataset.from_tensor_slices((starts, dense)).map(add_lists)
