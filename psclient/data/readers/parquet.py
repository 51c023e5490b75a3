"""The format of `from_parquet`, in which a shard is one row group or a few small ones."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from psclient.data.data_record import DataSource
from psclient.data.readers import parquet_blocks, parquet_columns, parquet_tables
from psclient.data.readers.blocks import Blocks
from psclient.data.readers.columns import Label
from psclient.data.readers.file_layouts import FileFormat
from psclient.data.readers.files import File, Search, map_files
from psclient.data.readers.python_source import PickledShard
from psclient.data.shard_layout import Reading, ShardLayout
from psclient.units import check_size

# Small row groups share a shard until it has so many rows, or this share of its file. Positions in
# checkpoints count these shards, so other numbers would refuse to resume in the middle of an epoch.
_SHARD_ROWS = 1 << 16
_SHARDS_PER_FILE = 16


class ParquetFormat(FileFormat):
    """The `FileFormat` of Parquet files. The first files that it divides fix the columns' types."""

    def __init__(self, batch_size: int, columns: Any, label: Label, follow: bool) -> None:
        self._batch_size = check_size("batch_size", batch_size)
        self._asked, self._label, self._follow = columns, label, follow
        self._first: list[tuple[File, parquet_blocks.Footer]] = []
        self._tables: dict[str, Any] = {}
        self._blocks: Blocks | None = None
        self.needs_a_file = not isinstance(columns, Mapping) or any(
            kind is None for kind in columns.values()
        )

    def find(self, pattern: str, hidden: bool) -> tuple[Search, list[File]]:
        search = Search(pattern, by_tensorflow=False)
        files = parquet_tables.current_files(search, self._follow, self._tables)
        # Hive leaves an empty file for a task with no rows.
        return search, [file for file in files if file.size != 0 or not file.below]

    def divide(self, files: Sequence[File], range_bytes: int | None) -> ShardLayout:
        found = [*zip(files, map_files(parquet_blocks.read_footer, files), strict=True)]
        self._blocks = blocks = self._blocks or self._fix_columns(found)
        later = (
            parquet_columns.choose(self._asked, self._first + found)
            if self._follow
            else blocks.columns
        )
        for old, new in zip(blocks.columns, later, strict=False):
            if (old.dtype, old.lists) != (new.dtype, new.lists):
                raise ValueError(
                    f"The column {old.name!r} has another type in {files[0].name}, or in a file "
                    "that came with it, than the dataset has taken for it. Give it a dtype in "
                    "columns, or make the dataset again."
                )
        shards = [
            parquet_blocks.RowGroups(
                file, groups, rows, sum(footer.group_rows), len(footer.group_rows)
            )
            for file, footer in found
            for groups, rows in _group_ranges(footer.group_rows, self._batch_size)
        ]
        keys = [
            (
                file.name,
                groups.start,
                groups.stop,
                *parquet_blocks.folder_values(file.path).values(),
            )
            for file, groups, *_ in shards
        ]
        sizes = {file.name: file.size for file in files}
        source = DataSource("from_parquet", self._batch_size, sizes, keys, blocks.mixes)

        def load(reading: Reading) -> PickledShard:
            return PickledShard(([shards[index] for index in reading.shards], reading.seed))

        return ShardLayout(shards, source, load)

    def read_fn(self) -> Any:
        assert self._blocks
        return self._blocks.read_fn(functools.partial(parquet_blocks.read, self._blocks.columns))

    def _fix_columns(self, found: list[tuple[File, parquet_blocks.Footer]]) -> Blocks:
        blocks = Blocks(parquet_columns.choose(self._asked, found), self._batch_size, self._label)
        asked = self._asked if isinstance(self._asked, Mapping) else {}
        self._asked = {column.name: asked.get(column.name) for column in blocks.columns}
        self._first = found if self._follow else []
        return blocks


def _group_ranges(group_rows: Sequence[int], batch_size: int) -> Iterator[tuple[range, int]]:
    """Yields the row groups and the rows of each shard of a file, which has one shard at least."""
    enough = max(batch_size, min(_SHARD_ROWS, sum(group_rows) // _SHARDS_PER_FILE))
    first = rows = 0
    for stop, count in enumerate(group_rows[:-1], 1):
        if (rows := rows + count) >= enough:
            yield range(first, stop), rows
            first, rows = stop, 0
    yield range(first, len(group_rows)), sum(group_rows[first:])
