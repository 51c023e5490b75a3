"""Finds the header and the separator of CSV files, and reads their rows.

Files from spreadsheets are untidy. So this accepts a byte order mark, lines above the header, empty
rows, four separators, and column names that differ in case or spacing.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.units import check_size

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_BYTES = 1 << 16
_EMPTY_ROW = r'[\s,;|"]*'


class Header(NamedTuple):
    """The layout of a CSV file, as its header line gives it."""

    separator: str
    names: tuple[str, ...]  # of all columns, normalized
    indexes: tuple[int, ...]  # of the wanted columns, in the order that the user gave them


def shards_and_read_fn(
    paths: list[str], batch_size: int, columns: Mapping[str, Any]
) -> tuple[list[tuple[str, int]], Callable[[Any], tf.data.Dataset]]:
    """Checks that all files have the same header, and returns their shards and a `read_fn`.

    Each shard is a path, and the number of lines that come before the file's first row.
    """
    batch_size = check_size("batch_size", batch_size)
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError(f'columns must be a dict such as {{"age": tf.int64}}, not {columns!r}.')
    found = {path: _find_header(path, list(columns)) for path in paths}
    headers = {path: header for path, (_, header) in found.items() if header}
    if not headers:
        raise ValueError(f"{paths[0]} is empty, and so is any other file that matches.")
    first, header = next(iter(headers.items()))
    for path, other in headers.items():
        if other != header:
            raise ValueError(f"{path} has {_describe(other)}, but {first} has {_describe(header)}.")

    indexes = dict(zip(columns, header.indexes, strict=True))
    # Every field is decoded, so that a row with a stray separator is an error and not a misreading.
    defaults: list[Any] = [""] * len(header.names)
    for name, kind in columns.items():
        defaults[indexes[name]] = tf.zeros([0], kind) if isinstance(kind, tf.DType) else kind

    def decode(lines: tf.Tensor) -> dict[str, tf.Tensor]:
        fields = tf.io.decode_csv(lines, defaults, header.separator)
        return {name: _trimmed(fields[index]) for name, index in indexes.items()}

    def read(shard: tuple[tf.Tensor, tf.Tensor]) -> tf.data.Dataset:
        lines = tf.data.TextLineDataset(shard[0]).skip(shard[1])
        rows = lines.filter(lambda line: ~tf.strings.regex_full_match(line, _EMPTY_ROW))
        return rows.batch(batch_size).map(decode).prefetch(2)

    return [(path, skip) for path, (skip, _) in found.items()], read


def _trimmed(column: tf.Tensor) -> tf.Tensor:
    """Removes the spaces around the values of a string column."""
    return tf.strings.strip(column) if column.dtype == tf.string else column


def _find_header(path: str, wanted: list[str]) -> tuple[int, Header | None]:
    """Returns the number of the first line that names all `wanted` columns, and its header.

    For an empty file the header is `None`. If no line names them all, the error shows the nearest.
    """
    with tf.io.gfile.GFile(path, "rb") as file:
        lines = file.read(_HEADER_SEARCH_BYTES).decode("utf-8-sig", "replace").split("\n")
    if all(re.fullmatch(_EMPTY_ROW, line) for line in lines):
        return len(lines), None
    closest, missing = "", wanted
    for number, line in enumerate(map(str.rstrip, lines, ["\r"] * len(lines)), 1):
        if "\r" in line or "\0" in line:
            raise ValueError(
                f"{path} is not UTF-8 text with LF or CRLF line ends. Save it as that."
            )
        for separator in _SEPARATORS:
            fields = [field.strip() for field in next(csv.reader([line], delimiter=separator), [])]
            matches = {name: _matching_fields(name, fields, wanted) for name in wanted}
            absent = [name for name, found in matches.items() if not found]
            if not absent:
                if twice := [name for name, found in matches.items() if len(found) > 1]:
                    raise ValueError(f"{path} has more than one column called {twice[0]!r}.")
                indexes = tuple(found[0] for found in matches.values())
                return number, Header(separator, tuple(map(_normalized, fields)), indexes)
            if len(absent) < len(missing) or not closest.strip():
                closest, missing = line, absent
    raise ValueError(
        f"{path} has no header with {missing}. The likeliest line is {closest[:200]!r}."
    )


def _matching_fields(name: str, fields: list[str], wanted: list[str]) -> list[int]:
    """Returns the indexes of the header fields that are called `name`.

    If none is called exactly that, normalized names are compared, unless two wanted columns have
    the same normalized name.
    """
    exact = [index for index, field in enumerate(fields) if field == name]
    if exact or [*map(_normalized, wanted)].count(_normalized(name)) > 1:
        return exact
    return [index for index, field in enumerate(fields) if _normalized(field) == _normalized(name)]


def _normalized(name: str) -> str:
    """Drops case and punctuation, so that "User ID", "user_id" and "userId" are equal."""
    return re.sub(r"[\W_]", "", name).casefold()


def _describe(header: Header) -> str:
    """Returns a header in words, for an error message."""
    return f"the columns {list(header.names)} separated by {header.separator!r}"
