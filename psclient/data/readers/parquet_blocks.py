"""Reads some row groups of a Parquet file on a worker, as blocks of flat arrays.

A *block* is a run of batches that have the same size. Its first array holds the number of batches
and that size. Then, for each column, come the row splits of each level of lists, and the values.
Strings are three arrays: all their bytes as one string, and where each starts, and its length.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tensorflow as tf

from psclient.data.readers.parquet_columns import Column, is_string
from psclient.data.readers.parquet_files import File, column_types

# A block has at least one batch, and otherwise stays within both of these.
_BLOCK_ROWS = 1 << 14
_BLOCK_BYTES = 1 << 23
_SMALL_DICTIONARY_BYTES = 1 << 17  # one this small is sent with each block, and is not decoded


@dataclasses.dataclass(frozen=True)
class RowGroups:
    """One shard: some row groups of a file, and the size that the file had when it was found."""

    file: File
    groups: range
    file_rows: int
    file_groups: int

    def __str__(self) -> str:
        first, last = self.groups.start, self.groups.stop - 1
        groups = f"row groups {first} to {last}" if last > first else f"row group {first}"
        return f"{self.file.name}, {groups}"


class _BadValue(Exception):
    """Says what is wrong with a column. Its text follows the names of the column and the file."""


def block_dtypes(columns: Sequence[Column]) -> list[tf.DType]:
    """Returns the types of a block's arrays."""
    dtypes = [tf.int64]
    for column in columns:
        dtypes += [tf.int64] * column.depth + [column.dtype]
        dtypes += [tf.int32, tf.int32] if column.dtype == tf.string else []
    return dtypes


def read(columns: Sequence[Column], batch_size: int, shard: RowGroups) -> Iterator[list[Any]]:
    """Yields the blocks of a shard. Only the last one can have a batch that is not full."""
    with shard.file.open() as parquet:
        metadata = parquet.metadata
        if (metadata.num_rows, metadata.num_row_groups) != (shard.file_rows, shard.file_groups):
            raise ValueError(
                f"{shard.file.name} has changed since from_parquet read its footer. Make the "
                "dataset again."
            )
        stored = column_types(parquet.schema_arrow)
        names = [column.name for column in columns if column.name in stored]
    texts = {column.name for column in columns if column.dtype == tf.string}
    encoded = _with_small_dictionaries(metadata, shard.groups, texts)
    with shard.file.open(metadata=metadata, read_dictionary=encoded) as parquet:
        for table in _tables(parquet, shard.groups, names or [*stored][:1], batch_size):
            yield _block(table, columns, shard.file, batch_size)
    pa.default_memory_pool().release_unused()


def _with_small_dictionaries(
    metadata: pq.FileMetaData, groups: range, names: set[str]
) -> list[str]:
    """Returns those columns of strings that are stored as indexes into a few values."""

    def is_small(chunk: pq.ColumnChunkMetaData) -> bool:
        size = chunk.data_page_offset - (chunk.dictionary_page_offset or 0)
        return chunk.has_dictionary_page and size <= _SMALL_DICTIONARY_BYTES

    return [
        column.path
        for index, column in enumerate(metadata.schema)
        if column.path in names
        and column.path == column.name  # so it is not within a struct
        and column.physical_type == "BYTE_ARRAY"
        and all(is_small(metadata.row_group(group).column(index)) for group in groups)
    ]


def _tables(
    parquet: pq.ParquetFile, groups: range, names: list[str], batch_size: int
) -> Iterator[pa.Table]:
    """Yields the rows of each block."""
    sizes = {index: parquet.metadata.row_group(index) for index in groups}
    sizes = {index: group for index, group in sizes.items() if group.num_rows}
    row_bytes = max((_row_bytes(group, names) for group in sizes.values()), default=0)
    batches = min(_BLOCK_ROWS, _BLOCK_BYTES // max(1, row_bytes)) // batch_size
    block_rows = max(1, batches) * batch_size
    pieces, rows = [], 0
    for index, group in sizes.items():  # pyarrow cannot read lists of categories across groups
        step = min(block_rows, group.num_rows)
        for piece in parquet.iter_batches(step, [index], names, use_threads=False):
            pieces.append(piece)
            if (rows := rows + piece.num_rows) >= block_rows:
                table, whole = pa.Table.from_batches(pieces), rows - rows % batch_size
                yield table.slice(0, whole)
                rows -= whole
                pieces = table.slice(whole).to_batches() if rows else []
    if rows:
        table, whole = pa.Table.from_batches(pieces), rows - rows % batch_size
        yield from (part for part in (table.slice(0, whole), table.slice(whole)) if len(part))


def _row_bytes(group: pq.RowGroupMetaData, names: list[str]) -> int:
    """Returns about how many bytes the named columns have in one row of a row group."""
    prefixes = tuple(f"{name}." for name in names)
    chunks = map(group.column, range(group.num_columns))
    read = (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
    return sum(chunk.total_uncompressed_size for chunk in read) // group.num_rows


def _block(table: pa.Table, columns: Sequence[Column], file: File, batch_size: int) -> list[Any]:
    """Returns the arrays of the block that has the rows of `table`."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    rows, stored = len(table), dict(zip(table.column_names, table.columns, strict=True))
    arrays = [np.array([max(1, rows // batch_size), min(rows, batch_size)], np.int64)]
    for column in columns:
        if column.name in stored:
            chunks = stored[column.name].chunks
            array = chunks[0] if len(chunks) == 1 else pa.concat_arrays([*map(_decoded, chunks)])
        else:
            array = pa.repeat(file.folders.get(column.name), rows)
        try:
            arrays += _column_arrays(array, column)
        except _BadValue as problem:
            raise ValueError(f"The column {column.name!r} of {file.name} {problem}") from None
    return arrays


def _column_arrays(array: pa.Array, column: Column) -> list[np.ndarray]:
    """Returns the arrays of one column."""
    if isinstance(array, pa.DictionaryArray) and column.dtype == tf.string and not column.depth:
        _check_nulls(array, column)
        return _strings_by_index(array, column)
    array, splits = _decoded(array), []
    for _ in range(column.depth):
        _check_nulls(array, column)
        splits.append(np.zeros(len(array) + 1, np.int64))
        if pa.types.is_null(array.type):
            array = array[:0]
        else:
            np.cumsum(pc.list_value_length(array).fill_null(0), out=splits[-1][1:])
            array = _decoded(array.flatten())
    _check_nulls(array, column)
    try:
        values = _strings(array, column) if column.dtype == tf.string else [_numbers(array, column)]
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise _BadValue(
            f"is {array.type}, and does not fit {column.dtype.name}: {error}. Give it another "
            "dtype in columns, or a default of another type, such as np.int64(0) or 0.0."
        ) from None
    return splits + values


def _decoded(array: pa.Array) -> pa.Array:
    """Returns the plain values of an array of categories or of an extension type."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _check_nulls(array: pa.Array, column: Column) -> None:
    if column.default is None and array.null_count:
        kind = column.dtype.as_numpy_dtype.__name__  # NumPy 1 does not print a number's type
        example = "''" if column.dtype == tf.string else f"np.{kind}(0)"
        raise _BadValue(
            f"has a null. Give it a default, as in columns={{{column.name!r}: {example}}}."
        )


def _numbers(array: pa.Array, column: Column) -> np.ndarray:
    """Returns the values as numbers or booleans. Only a float may be rounded."""
    kind = array.type
    if pa.types.is_temporal(kind):
        array = _time_as_number(array)
    elif pa.types.is_floating(kind) and column.default is not None:
        array = array.cast(pa.float32()) if kind == pa.float16() else array
        # A NaN is missing too, and only some writers store it as a null.
        if (missing := pc.is_nan(array)).true_count:
            array = pc.if_else(missing, None, array)
    elif pa.types.is_decimal(kind) and column.dtype.is_floating:
        array = array.cast(pa.string())  # Arrow's own cast may miss the nearest float
    target = pa.from_numpy_dtype(column.dtype.as_numpy_dtype)
    if array.type != target:
        array = array.cast(target, safe=not column.dtype.is_floating)
    if array.null_count:
        array = pc.coalesce(array, pa.scalar(column.default, target))
    return array.to_numpy(zero_copy_only=False)


def _time_as_number(array: pa.Array) -> pa.Array:
    """Returns dates as days, and timestamps, times and durations as microseconds."""
    if pa.types.is_date(array.type):
        return array.cast(pa.date32()).view(pa.int32())
    counts = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    if array.type.unit == "ns":
        return pc.divide(counts, 1000)
    return pc.multiply_checked(counts, {"s": 1_000_000, "ms": 1000, "us": 1}[array.type.unit])


def _strings(array: pa.Array, column: Column) -> list[np.ndarray]:
    """Returns the bytes of all values, the start of each, and the length of each."""
    nulls_are_empty = array.type in (pa.string(), pa.binary())
    if not nulls_are_empty:
        array = array.cast(pa.binary() if is_string(array.type) else pa.string())
    if array.null_count and (column.default or not nulls_are_empty):
        array = pc.coalesce(array.view(pa.binary()), column.default)
    if column.depth:  # one more, because TensorFlow cannot cut no strings at all
        array = pa.concat_arrays([array, pa.array([""], array.type)])
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(array) + 1, 4 * array.offset)
    text = np.array([data[offsets[0] : offsets[-1]].to_pybytes() if data else b""], object)
    return [text, offsets[:-1] - offsets[0], offsets[1:] - offsets[:-1]]


def _strings_by_index(array: pa.DictionaryArray, column: Column) -> list[np.ndarray]:
    """Returns what `_strings` does, but with the bytes of each distinct value only once."""
    values = array.dictionary
    with_null = pa.concat_arrays([values, pa.nulls(1, values.type)]) if array.null_count else values
    text, starts, lengths = _strings(with_null, column)
    indexes = array.indices.cast(pa.int32()).fill_null(len(values)).to_numpy()
    return [text, starts.take(indexes), lengths.take(indexes)]
