"""Opens Parquet files, and reads some row groups of one on a worker."""

from __future__ import annotations

import contextlib
import io
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from psclient import paths
from psclient.data.readers.columns import BadValue, Column, converted
from psclient.data.readers.files import File

_BLOCK_ROWS, _BLOCK_BYTES = 1 << 14, 1 << 23  # which are decoded at a time
_SMALL_DICTIONARY_BYTES = 1 << 17
# Each column is read through a buffer, so that no large row group is ever in memory whole.
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 1 << 16, 1 << 21
_FETCH_BYTES = 1 << 28  # a remote row group up to this size is fetched at once
_GAP_BYTES = 1 << 21  # between two columns, which take less time than another request


class Footer(NamedTuple):
    """What a file's footer says.

    Attributes:
        types: The type of each column. Field `b` of the struct `a` is the column "a.b".
        group_rows: The rows in each row group.
        ranges: The columns that pandas has stored as a start, a stop and a step.
    """

    types: dict[str, pa.DataType]
    group_rows: list[int]
    ranges: dict[str, range]


class RowGroups(NamedTuple):
    """One shard: some row groups of a file, with the rows that they had when it was found."""

    file: File
    groups: range
    weight: int
    file_rows: int
    file_groups: int

    def __str__(self) -> str:
        first, last = self.groups.start, self.groups.stop - 1
        groups = f"row groups {first} to {last}" if last > first else f"row group {first}"
        return f"{self.file.name}, {groups}"


class _Fetched(io.RawIOBase):
    """A remote file, of which the wanted columns of one row group are fetched in a few requests."""

    def __init__(self, file: pa.NativeFile, chunks: list[pq.ColumnChunkMetaData]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell  # type: ignore[method-assign]
        spans: list[list[int]] = []
        for start, size in sorted((_start_of(c), c.total_compressed_size) for c in chunks):
            if not spans or start > spans[-1][1] + _GAP_BYTES:
                spans.append([start, start])
            spans[-1][1] = start + size
        fits = sum(end - start for start, end in spans) <= _FETCH_BYTES
        self._spans = {start: file.read_at(end - start, start) for start, end in spans if fits}

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        at = self.tell()
        for start, data in self._spans.items():
            if start <= at <= start + len(data) - size:
                self.seek(at + size)
                return data[at - start : at - start + size]
        return self._file.read(size)


def read_footer(file: File) -> Footer:
    with _opened(file) as source:
        return _footer(file, _parquet(source))


def folder_values(path: str) -> dict[str, str | None]:
    """Returns the value, or `None` for a null, of each `key=value` folder in a file's path."""
    pairs = (map(urllib.parse.unquote, folder.partition("=")) for folder in path.split("/")[:-1])
    null = "__HIVE_DEFAULT_PARTITION__"
    return {key: None if value == null else value for key, equals, value in pairs if key and equals}


def read(columns: Sequence[Column], shard: RowGroups) -> Iterator[list[pa.Array]]:
    """Yields the converted columns of a shard, some rows at a time."""
    file, folders = shard.file, folder_values(shard.file.path)
    with _opened(file) as source:
        parquet = _parquet(source)
        types, rows, ranges = _footer(file, parquet)
        if (sum(rows), len(rows)) != (shard.file_rows, shard.file_groups):
            raise ValueError(
                f"{file.name} has changed since from_parquet read its footer. Make the dataset "
                "again."
            )
        stored = types.keys() - ranges.keys()
        names = [column.name for column in columns if column.name in stored] or [*types][:1]
        texts = {column.name for column in columns if column.dtype == tf.string}
        row, groups = sum(rows[: shard.groups.start]), filter(rows.__getitem__, shard.groups)
        step = [64]  # how many rows to decode next, which follows from the size of the last ones
        for table in _tables(file, source, parquet.metadata, groups, names, texts, step):
            found = dict(zip(table.column_names, (c.chunk(0) for c in table.columns), strict=True))
            for name, numbers in ranges.items():
                found[name] = pa.array(numbers.start + numbers.step * np.r_[row : row + len(table)])
            row, arrays = row + len(table), []
            for column in columns:
                if column.name not in found:
                    found[column.name] = pa.repeat(folders.get(column.name), len(table))
                try:
                    arrays.append(converted(found[column.name], column))
                except BadValue as error:
                    raise ValueError(f"The column {column.name!r} of {file.name} {error}") from None
            size = sum(getattr(array, "indices", array).nbytes for array in arrays)
            step[0] = min(_BLOCK_ROWS, 16 * step[0], 1 + len(table) * _BLOCK_BYTES // max(1, size))
            yield arrays


def _tables(
    file: File,
    source: Any,
    metadata: Any,
    groups: Iterable[int],
    names: list[str],
    texts: set[str],
    step: list[int],
) -> Iterator[pa.Table]:
    """Yields the named columns of some row groups."""
    wanted = {*names}
    leaves = [(i, leaf) for i, leaf in enumerate(metadata.schema) if _prefixes(leaf.path) & wanted]
    for group in groups:  # pyarrow cannot read lists of categories across groups
        chunks = [*map(metadata.row_group(group).column, (index for index, _ in leaves))]
        categories = [
            leaf.path
            for (_, leaf), chunk in zip(leaves, chunks, strict=True)
            if leaf.path == leaf.name and leaf.name in texts and _repeats(chunk)
        ]
        remote = paths.is_url(file.name)
        parquet = _parquet(
            pa.PythonFile(_Fetched(source, chunks), "r") if remote else source,
            metadata=metadata,
            read_dictionary=categories,
            buffer_size=_REMOTE_BUFFER_BYTES if remote else _LOCAL_BUFFER_BYTES,
        )
        for piece in parquet.iter_batches(step[0], [group], names, use_threads=False):
            table = pa.table(piece)
            while any(map(pa.types.is_struct, table.schema.types)):
                table = table.flatten()
            yield table
            parquet.reader.set_batch_size(step[0])


def _repeats(chunk: pq.ColumnChunkMetaData) -> bool:
    """Returns whether strings are stored as indexes into few values, and so are best left so."""
    size = chunk.data_page_offset - _start_of(chunk)
    # A writer goes on with plain strings once its dictionary has about a megabyte.
    is_few = size <= _SMALL_DICTIONARY_BYTES or size > 0.97 * chunk.total_compressed_size
    is_few &= chunk.total_uncompressed_size <= (2 << 20) + 3 * chunk.num_values
    return chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and is_few


def _start_of(chunk: pq.ColumnChunkMetaData) -> int:
    return chunk.dictionary_page_offset or chunk.data_page_offset


def _prefixes(path: str) -> set[str]:
    return {path[:end] for end, letter in enumerate(f"{path}.") if letter == "."}


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pa.NativeFile]:
    """Opens a file. An error from pyarrow within the block is given the file's name."""
    try:
        with file.open() as source:
            yield source
    except (pa.ArrowException, OSError) as error:
        kind = type(error) if isinstance(error, OSError) else ValueError
        raise kind(f"{file.name} cannot be read as Parquet: {error}") from None


def _parquet(source: pa.NativeFile, **options: Any) -> pq.ParquetFile:
    options["coerce_int96_timestamp_unit"] = "us"  # nanoseconds overflow after the year 2262
    return pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True, **options)


def _footer(file: File, parquet: pq.ParquetFile) -> Footer:
    metadata, schema = parquet.metadata, parquet.schema_arrow
    if len(set(schema.names)) < len(schema.names):
        raise ValueError(f"{file.name} has columns with the same name: {schema.names}.")
    rows = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    types, ranges = _column_types(schema), {}
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if (
            isinstance(index, dict)
            and isinstance(index["name"], str)
            and index["name"] not in types
        ):
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == sum(rows):  # a part of a table may have the range of the whole
                types[index["name"]], ranges[index["name"]] = pa.int64(), numbers
    return Footer(types, rows, ranges)


def _column_types(fields: Iterable[pa.Field]) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    for field in fields:
        is_struct = pa.types.is_struct(field.type)
        types.update(_column_types(field.flatten()) if is_struct else {field.name: field.type})
    return types
