"""Reading CSV files as people really save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.units import check_count

_SEPARATORS = ",;\t|"
_HEAD_BYTES = 1 << 16
_EMPTY_ROW = r'[\s,;|"]*'


class Header(NamedTuple):
    separator: str
    names: tuple[str, ...]
    positions: tuple[int, ...]  # of the columns that are wanted


def plan(
    paths: list[str], batch_size: int, columns: Mapping[str, Any]
) -> tuple[list[tuple[str, int]], Callable[[Any], tf.data.Dataset]]:
    """Returns shards, each a path and how many lines precede its rows, and their `read_fn`."""
    check_count("batch_size", batch_size)
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError(f'columns must be a dict such as {{"age": tf.int64}}, not {columns!r}.')
    found = {path: _find_header(path, list(columns)) for path in paths}
    headers = {path: header for path, (_, header) in found.items() if header}
    if not headers:
        raise ValueError(f"{paths[0]} is empty, and so is any other file that matches.")
    first, header = next(iter(headers.items()))
    for path, other in headers.items():
        if other != header:
            raise ValueError(f"{path} has {_show(other)}, but {first} has {_show(header)}.")

    positions = dict(zip(columns, header.positions, strict=True))
    # Every field is decoded, so that a row with a stray separator is an error and not a misreading.
    defaults: list[Any] = [""] * len(header.names)
    for name, kind in columns.items():
        defaults[positions[name]] = tf.zeros([0], kind) if isinstance(kind, tf.DType) else kind

    def decode(lines: tf.Tensor) -> dict[str, tf.Tensor]:
        fields = tf.io.decode_csv(lines, defaults, header.separator)
        return {name: _trimmed(fields[position]) for name, position in positions.items()}

    def read(shard: tuple[tf.Tensor, tf.Tensor]) -> tf.data.Dataset:
        lines = tf.data.TextLineDataset(shard[0]).skip(shard[1])
        rows = lines.filter(lambda line: ~tf.strings.regex_full_match(line, _EMPTY_ROW))
        return rows.batch(batch_size).map(decode).prefetch(2)

    return [(path, skip) for path, (skip, _) in found.items()], read


def _trimmed(column: tf.Tensor) -> tf.Tensor:
    return tf.strings.strip(column) if column.dtype == tf.string else column


def _find_header(path: str, wanted: list[str]) -> tuple[int, Header | None]:
    """Returns the header's line number, and the header. An empty file has none."""
    with tf.io.gfile.GFile(path, "rb") as file:
        lines = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace").split("\n")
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
            matches = {name: _matches(name, fields, wanted) for name in wanted}
            absent = [name for name, found in matches.items() if not found]
            if not absent:
                if twice := [name for name, found in matches.items() if len(found) > 1]:
                    raise ValueError(f"{path} has more than one column called {twice[0]!r}.")
                positions = tuple(found[0] for found in matches.values())
                return number, Header(separator, tuple(map(_plain, fields)), positions)
            if len(absent) < len(missing) or not closest.strip():
                closest, missing = line, absent
    raise ValueError(
        f"{path} has no header with {missing}. The likeliest line is {closest[:200]!r}."
    )


def _matches(name: str, fields: list[str], wanted: list[str]) -> list[int]:
    """The fields called exactly `name` or, if that cannot be mistaken, roughly so."""
    exact = [position for position, field in enumerate(fields) if field == name]
    if exact or [*map(_plain, wanted)].count(_plain(name)) > 1:
        return exact
    return [position for position, field in enumerate(fields) if _plain(field) == _plain(name)]


def _plain(name: str) -> str:
    """The same for "User ID", "user_id" and "userId"."""
    return re.sub(r"[\W_]", "", name).casefold()


def _show(header: Header) -> str:
    return f"the columns {list(header.names)} separated by {header.separator!r}"
