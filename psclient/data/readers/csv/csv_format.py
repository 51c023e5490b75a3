"""The format of `from_csv`, which puts the header, the rows and the values together."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import tensorflow as tf

from psclient.data.readers import lines
from psclient.data.readers.blocks import Blocks
from psclient.data.readers.columns import Column, Label, converted, declared
from psclient.data.readers.csv import rows, values
from psclient.data.readers.csv.headers import Header, HeaderFinder
from psclient.data.readers.file_shards import FileShard, RangedFormat, RecordStart
from psclient.data.readers.files import File, map_files
from psclient.data.readers.python_source import PickledShard

_WIDTHS = "width", "padded_width"


class CsvFormat(RangedFormat):
    """The `FileFormat` of CSV files. It takes the arguments of `from_csv`."""

    by_tensorflow = False

    def __init__(
        self,
        batch_size: int,
        columns: Mapping[str, Any],
        header: bool,
        separator: str | None,
        decimal: str,
        label: Label,
        compression: str | None,
    ) -> None:
        super().__init__("from_csv", batch_size, compression)
        if not isinstance(columns, Mapping) or not columns:
            raise ValueError(
                f'columns must be a dict such as {{"age": tf.int64}}, not {columns!r}.'
            )
        if not isinstance(header, bool):
            raise ValueError(f"header must be True or False, not {header!r}.")
        if decimal not in (".", ","):
            raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
        is_text = isinstance(separator, str) and re.fullmatch(r'[^"\r\n]+', separator)
        if separator is not None and not is_text:
            raise ValueError(
                f"separator must be text with no quote or line end, not {separator!r}."
            )
        self._blocks = Blocks(
            [declared(*item) for item in columns.items()], self._batch_size, label
        )
        self._finder = HeaderFinder([*columns], header, separator, decimal, compression)
        self._decimal, self.mixes = decimal, self._blocks.mixes

    def inspect(self, files: Sequence[File]) -> tuple[list[FileShard], RecordStart]:
        found = [*zip(files, map_files(self._finder.find, files), strict=True)]
        wholes = [FileShard(file, storage) for file, (storage, _) in found]
        headers = {file.name: header for file, (_, header) in found if header}
        if files and not headers:
            raise ValueError(f"{files[0].name} is empty, and so is any other file that matches.")
        for name, header in headers.items():
            if header[:3] != headers[first := next(iter(headers))][:3]:
                raise ValueError(f"{name} has {header}, but {first} has {headers[first]}.")
        widths = {key: max(getattr(h, key) for h in headers.values()) for key in _WIDTHS if headers}
        return wholes, lambda data: rows.row_start(headers[first]._replace(**widths), data)

    def pack(self, shards: list[FileShard], seed: int | None) -> PickledShard:
        return PickledShard((shards, seed))

    def read_fn(self) -> Any:
        read = functools.partial(_read, self._blocks.columns, self._finder, self._decimal)
        return self._blocks.read_fn(read)


def _read(
    columns: Sequence[Column], finder: HeaderFinder, decimal: str, shard: FileShard
) -> Iterator[list[pa.Array]]:
    """Yields the converted columns of a shard. It finds the header anew, as the file is now."""
    header: Header | None = finder.find(shard.file)[1]
    if not header:
        return
    # Files that were joined end to end repeat their header. But a single name may be a value.
    only_strings = all(column.dtype == tf.string for column in columns)
    if only_strings and (shard.in_format_1 or len(header.names) == 1):
        header = header._replace(text=None)
    try:
        skip = 0 if shard.part else header.lines
        types = [*map(values.arrow_type, columns)] if decimal == "." else []
        for texts, numbers, padded in rows.fields(lines.line_blocks(shard), skip, header, types):
            pairs = zip(texts, columns, strict=True)
            yield [converted(values.parse(t, c, decimal, numbers, padded), c) for t, c in pairs]
    except rows.BadRow as error:
        before = lines.byte_blocks(shard._replace(start=0, end=shard.start))
        line = error.args[0] + sum(block.count(b"\n") for block in before if shard.start)
        raise ValueError(f"{shard}, line {line}, {error.args[1]}") from None
