"""The format of `from_csv`, which puts the header, the rows and the values together."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.clusters.python_readers import ERROR_END, ERROR_START
from psclient.data.readers import lines
from psclient.data.readers.csv import rows, values
from psclient.data.readers.csv.dialect import MORE_TEXT, Row, unquoted
from psclient.data.readers.csv.headers import Header, HeaderFinder
from psclient.data.readers.file_shards import FileShard
from psclient.data.readers.labels import Label, label_splitter
from psclient.data.readers.storage import (
    Storage,
    read_head,
    refuse_other_kinds,
    starts_as_gzip,
    storage_of,
)
from psclient.data.readers.text import line_bytes
from psclient.tfcompat.data import dataset_steps

_PROOF_BYTES = 1 << 15  # of good rows, which show that a line does not lie within a quoted field
_CR_LINE_ENDS = re.compile(rb"[^\r\n]*\r+[^\r\n]")


class CsvOptions(NamedTuple):
    """The arguments of `from_csv` that say how to read a file."""

    batch_size: int
    columns: Mapping[str, Any]
    header: bool
    separator: str | None
    decimal: str
    label: Label
    compression: str | None


class CsvFormat:
    """The `FileFormat` of CSV files. It raises at once unless they all have the same columns.

    Args:
        options: How to read the files.
        paths: The files.
        for_format_1: Whether to make the batches that a position of format 1 counts.
    """

    def __init__(self, options: CsvOptions, paths: list[str], for_format_1: bool) -> None:
        _check(options)
        self._options = options
        self._columns = values.checked_columns(options.columns)
        self._split_label = label_splitter(options.label, options.columns)
        finder = HeaderFinder(
            [*options.columns], options.header, options.separator, options.decimal
        )
        found = [_inspect(path, options.compression, finder) for path in paths]
        self.files: Sequence[FileShard] = [file for file, _ in found]
        header = _shared_header({file.path: each for file, each in found if each}, paths[0])
        # Files that were joined end to end repeat their header. But a single name may be a value.
        all_text = all(column.dtype == tf.string for column in self._columns)
        keep_repeats = all_text and (for_format_1 or len(header.names) == 1)
        self._header = header._replace(text=None) if keep_repeats else header

    def record_bytes(self, head: bytes) -> int:
        return line_bytes(head)

    def record_start(self, data: bytes) -> int | None:
        """Returns the end of a row that is certain not to lie within a quoted field.

        If it is wrong after all, the range before it ends with an open quote, which is an error.
        """
        start = data.find(b"\n") + 1
        if not start or b'"' not in data:
            return start or None
        dialect, text = self._header.dialect, data.decode("latin-1").replace("\r", " ") + MORE_TEXT
        # Where quoted lines hold no separator, one row with all its fields is proof enough.
        proof = 0 if not dialect.quotes_reliably and self._header.width > 1 else _PROOF_BYTES
        while start:
            end, first_end = start, None
            for row in dialect.rows(text, start):
                if not self._is_plainly_right(row):
                    break
                end += len(row.text) + 1
                first_end = first_end or end
                if end - first_end >= proof:
                    return first_end
            start = text.find("\n", end) + 1
        return None

    def read(self, shard: FileShard, ranges: bool) -> tf.data.Dataset:
        header, report = self._header, _reporter(shard, ranges)
        indexes = sorted(set(header.indexes))

        def decode(batch: tf.Tensor, line_numbers: tf.Tensor) -> Any:
            separator = rows.standard_separator(header)
            fields = tf.io.decode_csv(batch, [""] * len(indexes), separator, select_cols=indexes)
            texts = [fields[indexes.index(index)] for index in header.indexes]
            parsed = values.parse(self._columns, texts, line_numbers, self._options.decimal, report)
            return self._split_label(parsed)

        chunks, size = lines.line_chunks(shard, ranges), self._options.batch_size
        batches = rows.row_batches(chunks, shard.skip_lines, header, size, report)
        return dataset_steps.map_(batches, decode).prefetch(2)

    def _is_plainly_right(self, row: Row) -> bool:
        """Returns whether a row has the right fields, and no quote that could be another row's."""
        header = self._header
        unquoted_fields = [
            field.strip() for field in row.fields if unquoted(field) == field.strip()
        ]
        if header.dialect.quotes_reliably:
            if not row.text.strip():
                return True
            suspect = any('"' in field for field in unquoted_fields)
        else:
            suspect = "\n" in row.text or any(field.startswith('"') for field in unquoted_fields)
        return not suspect and len(header.names) <= len(row.fields) <= header.padded_width


def _check(options: CsvOptions) -> None:
    separator = options.separator
    if not isinstance(options.header, bool):
        raise ValueError(f"header must be True or False, not {options.header!r}.")
    if options.decimal not in (".", ","):
        raise ValueError(f'decimal must be "." or ",", not {options.decimal!r}.')
    if separator is not None and not (
        isinstance(separator, str) and re.fullmatch(r'[^"\r\n]+', separator)
    ):
        raise ValueError(f"separator must be text with no quote or line end, not {separator!r}.")


def _inspect(
    path: str, compression: str | None, finder: HeaderFinder
) -> tuple[FileShard, Header | None]:
    """Returns a file as a whole shard, and its header unless it is empty."""
    storage = storage_of(path, compression)
    if compression is None and storage == Storage.GZIP and not starts_as_gzip(path):
        storage = Storage.PLAIN  # a browser unpacks a download, and leaves its name
    head = read_head(path, storage)
    refuse_other_kinds(path, head)
    if _CR_LINE_ENDS.match(head) and b"\0" not in head:
        if storage != Storage.PLAIN:
            raise ValueError(f"{path} is compressed, and its lines end in CR alone. Unpack it.")
        storage = Storage.CR_LINES
    header = finder.find(path, head.replace(b"\r", b"\n" if storage == Storage.CR_LINES else b""))
    return FileShard(path, int(storage), header.lines if header else 0), header


def _shared_header(headers: Mapping[str, Header], first_path: str) -> Header:
    """Returns the header that fits all files, or raises if they differ."""
    if not headers:
        raise ValueError(f"{first_path} is empty, and so is any other file that matches.")
    first, header = next(iter(headers.items()))
    for path, other in headers.items():
        if other[:3] != header[:3]:
            raise ValueError(f"{path} has {other}, but {first} has {header}.")
    return header._replace(
        width=max(each.width for each in headers.values()),
        padded_width=max(each.padded_width for each in headers.values()),
    )


def _reporter(shard: FileShard, ranges: bool) -> rows.Report:
    """Returns the `Report` that names the shard's file, and the line's number in that file."""

    @tf.function(autograph=False)  # so that it is traced once for all its uses
    def fail(shard: FileShard, line: tf.Tensor, problem: tf.Tensor) -> None:
        line = line + lines.lines_before(shard) if ranges else line
        message = shard.path + ", line " + tf.strings.as_string(line) + ", " + problem
        tf.raw_ops.Assert(condition=False, data=[ERROR_START + message + ERROR_END])

    def report(bad: tf.Tensor, numbers: tf.Tensor, describe: Callable[[tf.Tensor], Any]) -> None:
        def fail_at_first() -> bool:
            row = tf.where(bad)[0, 0]
            fail(shard, tf.reshape(numbers[row], []), tf.reshape(describe(row), []))
            return False

        tf.cond(tf.reduce_any(bad), fail_at_first, lambda: True)

    return report
