"""Turns Arrow's columns into batches of tensors, and mixes their rows, for CSV and Parquet alike.

Python is slow for each batch, and slower still for each string. So a worker's Python passes on a
*block* of many batches as a few flat arrays, and TensorFlow's ops cut that into batches. The plain
columns of one type are one matrix, and a string is its start and its length in one text.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from psclient import outages
from psclient.data.fingerprints import checksum
from psclient.data.readers.columns import Column, Label, label_splitter
from psclient.data.readers.python_source import python_read_fn
from psclient.tfcompat.data import dataset_steps

ReadArrays = Callable[[Any], Iterator[list[pa.Array]]]
"""Yields the converted columns of one shard, some rows at a time."""

# The most rows that are mixed at a time, and the most that they may hold at 8 bytes a value.
# Positions in checkpoints count batches of mixed rows, so the way of mixing must stay as it is.
_BUFFER_ROWS, _BUFFER_BYTES = 1 << 19, 16 << 20


class Blocks:
    """The batches of one dataset's `columns`, from a worker's Python to its tensors."""

    def __init__(self, columns: Sequence[Column], batch_size: int, label: Label) -> None:
        self.columns, self._batch_size, self._label = columns, batch_size, label
        # How many rows fit in the buffer depends on the columns.
        kinds = sorted((c.name, c.dtype.name, c.default) for c in columns if c.dtype == tf.string)
        self.mixes = (
            f"the columns with checksum {checksum(repr([sorted(c.name for c in columns), kinds]))}"
        )
        label_splitter(label, [column.name for column in columns])
        self._lists = [index for index, column in enumerate(columns) if column.lists]
        self._plain: dict[tf.DType, list[int]] = {tf.string: []}
        for index, column in enumerate(columns):
            if not column.lists:
                self._plain.setdefault(column.dtype, []).append(index)

    def read_fn(self, read: ReadArrays) -> Callable[[tf.Tensor], tf.data.Dataset]:
        """Returns the `read_fn` of a pickled pair of some shards and a seed."""
        dtypes = [tf.string, tf.int32, tf.int32, *list(self._plain)[1:]]
        for column in (self.columns[index] for index in self._lists):
            dtypes += [tf.int64] * len(column.lists)
            dtypes += [tf.int32, tf.int32] if column.dtype == tf.string else [column.dtype]
        read_blocks = python_read_fn(functools.partial(self._blocks, read), dtypes)

        def with_starts(*block: tf.Tensor) -> tf.data.Dataset:
            starts = tf.data.Dataset.range(0, tf.shape(block[1], tf.int64)[1], self._batch_size)
            return tf.data.Dataset.zip(starts, tf.data.Dataset.from_tensors(block).repeat())

        def batches(pickled: tf.Tensor) -> tf.data.Dataset:
            blocks = dataset_steps.flat_map(read_blocks(pickled), with_starts)
            return dataset_steps.map_(blocks, self._batch).prefetch(2)

        return tf.autograph.experimental.do_not_convert(batches)

    def _blocks(self, read: ReadArrays, reading: tuple[Any, ...]) -> Iterator[list[np.ndarray]]:
        """Yields the blocks of some shards, which are mixed if there is a seed.

        Each shard has a part of the buffer that matches its `weight`, so that all end together.
        """
        shards, seed = reading
        random = None if seed is None else np.random.RandomState(seed)
        total, sources = sum(shard.weight for shard in shards) or 1, []
        names = [column.name for column in self.columns]
        for shard in shards:
            pieces = (pa.record_batch(a, names) for a in outages.resumed(read, shard))
            unmixed = (([piece], True) for piece in pieces)
            sources.append(_runs(filter(len, pieces), shard.weight / total) if random else unmixed)
        held: list[pa.RecordBatch] = []
        while sources:
            runs = [next(source, ([], False)) for source in sources]
            sources = [source for source, (_, more) in zip(sources, runs, strict=True) if more]
            held += [piece for run, _ in runs for piece in run]
            count = sum(map(len, held))
            count -= count % self._batch_size if sources else 0
            ready, held = _split(held, count)
            if count:
                yield self._block(ready, count, random.permutation(count) if random else None)

    def _block(self, pieces: list[pa.RecordBatch], count: int, order: Any) -> list[np.ndarray]:
        """Returns the arrays of some rows. It goes by column, since one fits in a CPU's cache."""
        columns, texts = [*zip(*(piece.columns for piece in pieces), strict=True)], _Texts()
        strings, *numbers = self._plain.values()
        block = [_matrix(len(strings), count, tf.int32) for _ in range(2)]
        for row, index in enumerate(strings):
            block[0][row], block[1][row] = texts.spans(columns[index], order)
        for dtype, indexes in zip([*self._plain][1:], numbers, strict=True):
            block.append(_matrix(len(indexes), count, dtype))
            for row, index in zip(block[-1], indexes, strict=True):
                np.concatenate([chunk.to_numpy(False) for chunk in columns[index]], out=row)
                if order is not None:
                    row[:] = row.take(order)
        for index in self._lists:
            values = _joined(columns[index], order)
            while isinstance(values, pa.LargeListArray):
                block.append(values.offsets.to_numpy() - values.offsets[0].as_py())
                values = values.flatten()
            # There is one more string, because TensorFlow cannot cut none at all.
            is_text = values.type == pa.binary()
            block += texts.spans([values, pa.array([b""])]) if is_text else [values.to_numpy(False)]
        return [np.array([b"".join(texts.parts)], object), *block]

    def _batch(self, start: tf.Tensor, block: Sequence[tf.Tensor]) -> Any:
        """Returns the batch of a block that begins at the row `start`."""
        (text, *arrays), found = block, dict[int, Any]()
        for dtype, indexes in self._plain.items():
            cut = [arrays.pop(0) for _ in range(1 + (dtype == tf.string))]
            if indexes:
                cut = [tf.ensure_shape(each, [len(indexes), None]) for each in cut]
                cut = [each[:, start : start + self._batch_size] for each in cut]
                if dtype == tf.string:
                    flat = tf.strings.substr(text, *(tf.reshape(each, [-1]) for each in cut))
                    cut = [tf.reshape(flat, [len(indexes), -1])]
                found.update(zip(indexes, tf.unstack(cut[0]), strict=True))
        for index in self._lists:
            found[index] = _lists(
                self.columns[index], text, arrays, start, start + self._batch_size
            )
        columns = {column.name: found[index] for index, column in enumerate(self.columns)}
        return label_splitter(self._label, columns)(columns)


class _Texts:
    """The one text of a block, in `parts`."""

    def __init__(self) -> None:
        self.parts: list[memoryview] = []
        self._size = 0

    def spans(self, chunks: Sequence[pa.Array], order: Any = None) -> list[np.ndarray]:
        """Adds some strings, and returns their starts and their lengths, in `order`."""
        if order is not None and all(chunk.type == pa.binary() for chunk in chunks):
            chunks, order = [_joined(chunks, order)], None  # or TensorFlow would wait for memory
        found = []
        for chunk in chunks:
            offsets = _offsets(values := getattr(chunk, "dictionary", chunk))
            self.parts.append(memoryview(values.buffers()[2] or b"")[offsets[0] : offsets[-1]])
            start, self._size = self._size, self._size + len(self.parts[-1])
            if self._size >> 31:
                raise ValueError("A batch may hold 2 GB of strings at most. Make it smaller.")
            spans = offsets[:-1] + (start - offsets[0]), offsets[1:] - offsets[:-1]
            found.append(spans if values is chunk else [s.take(chunk.indices) for s in spans])
        joined = [np.concatenate(parts) for parts in zip(*found, strict=True)]
        return joined if order is None else [each.take(order) for each in joined]


def _runs(pieces: Iterator[pa.RecordBatch], share: float) -> Iterator[tuple[list[Any], bool]]:
    """Yields the rows that fill a share of the buffer, and whether more come after them."""
    held: list[pa.RecordBatch] = []
    most, room, sizes = max(1, int(share * _BUFFER_ROWS)), share * _BUFFER_BYTES, np.zeros(0, int)
    while True:
        while len(sizes) <= (most if sizes.sum() <= room else 1) and (new := next(pieces, None)):
            held.append(new)
            sizes = np.append(sizes, sum(map(_row_sizes, new.columns)))
        count = int(np.clip(sizes.cumsum().searchsorted(room, "right"), 1, most))
        (run, held), sizes = _split(held, count), sizes[count:]
        yield run, bool(held)


def _row_sizes(array: pa.Array) -> np.ndarray:
    """Returns the bytes of each row's values, which do not depend on how they were stored."""
    if isinstance(array, pa.LargeListArray):
        ends, splits = np.append(0, _row_sizes(array.flatten()).cumsum()), array.offsets.to_numpy()
        return np.diff(ends[splits - splits[0]])
    if isinstance(array, pa.DictionaryArray):
        return _row_sizes(array.dictionary).take(array.indices)
    return (
        np.diff(_offsets(array)) + 8 if array.type == pa.binary() else np.full(len(array), 8, "i4")
    )


def _split(pieces: list[pa.RecordBatch], count: int) -> tuple[list[Any], list[Any]]:
    """Returns the first `count` rows, and the others. It copies nothing."""
    first, others = [], []
    for piece in pieces:
        first += [piece[:count]] if count > 0 else []
        others += [piece[max(count, 0) :]] if count < len(piece) else []
        count -= len(piece)
    return first, others


def _matrix(columns: int, rows: int, dtype: tf.DType) -> np.ndarray:
    """Returns an empty matrix, which TensorFlow need not copy because Arrow aligns its memory."""
    memory = pa.allocate_buffer(columns * rows * dtype.size)
    return np.ndarray((columns, rows), dtype.as_numpy_dtype, memory)


def _joined(chunks: Sequence[pa.Array], order: Any) -> pa.Array:
    joined = pa.concat_arrays(chunks)
    return joined if order is None else joined.take(order)


def _offsets(strings: pa.Array) -> np.ndarray:
    return np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1, 4 * strings.offset)


def _lists(column: Column, text: tf.Tensor, arrays: list[tf.Tensor], start: Any, end: Any) -> Any:
    """Takes a column of lists from a block's `arrays`, and returns some of its rows."""
    levels = []
    for size in column.lists:
        splits = tf.reshape(arrays.pop(0), [-1])[start : end + 1]
        start, end = splits[0], splits[-1]
        levels.append((size, splits - start))
    if column.dtype == tf.string:
        spans = [arrays.pop(0)[start : end + 1] for _ in range(2)]
        values = tf.reshape(tf.strings.substr(text, *spans), [-1])[:-1]
    else:
        values = tf.reshape(arrays.pop(0), [-1])[start:end]
    for size, splits in reversed(levels):
        if not size:
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        elif isinstance(values, tf.RaggedTensor):
            values = tf.RaggedTensor.from_uniform_row_length(values, size, validate=False)
        else:
            values = tf.reshape(values, [-1, size, *values.shape[1:]])
    return values
