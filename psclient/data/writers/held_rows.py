"""The worker's side of writing Parquet: it holds the rows of steps, and writes them when asked.

A *part* is the rows of one file. They are held under a *keeper*, which is a Python reader that the
client keeps open. So TensorFlow frees them with that reader's iterator, however the client goes.
"""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from psclient.cluster.python_readers import ERROR_END, ERROR_START
from psclient.cluster.store_ops import open_file
from psclient.outages import patiently
from psclient.tfcompat.data import py_funcs

ADD, WRITE = "psclient-rows-add", "psclient-rows-write"
"""The tokens of the `PyFunc` ops that call `_add` and `_write_part`."""

ANY_NAME = "psclient-any-name"

_ARRAY_BYTES = 1024  # about what Arrow needs for an array, beside its values

_keepers: dict[bytes, dict[bytes, list[pa.RecordBatch]]] = {}  # the batches of each part


def keeper(name: bytes) -> Iterator[list[np.ndarray]]:
    """The reader that lets this process hold parts, until it is closed."""
    py_funcs.register(ADD, _add)
    py_funcs.register(WRITE, _write_part)
    _keepers[name] = {}
    try:
        while True:
            yield [np.array(True)]
    finally:
        del _keepers[name]
        pa.default_memory_pool().release_unused()


def rewrite(binary: Collection[str], files: list[str], copy: str, index: int) -> Iterator[bytes]:
    """Copies one of `files` with bytes in these columns, and yields the word that names the copy.

    Args:
        files: Their addresses. Only `index` is the shard, since an error would show a password.
        copy: The copy's address, with `ANY_NAME` in place of that word.
    """
    word = uuid.uuid4().hex  # so that a worker which was given up spoils no other's copy
    with open_file(files[index], "rb") as file:
        _write(pq.read_table(file), copy.replace(ANY_NAME, word), binary)
    yield word.encode()


def _add(part: np.ndarray, layout: bytes, rows: int, *arrays: np.ndarray) -> np.int64:
    """Adds a batch to a part, and returns the bytes that it takes.

    Args:
        part: The names of the keeper and of the part.
        layout: For each column, its name, the size of each level of its lists or `None`, and how
            many of those levels are ragged. It is JSON.
        arrays: For each column, its values and the splits of its ragged levels.
    """
    columns, rest = {}, iter(arrays)
    for name, sizes, ragged_rank in json.loads(layout):
        columns[name] = column = _column(
            next(rest), [next(rest) for _ in range(ragged_rank)], sizes
        )
        if len(column) != rows:
            raise ValueError(
                f"{ERROR_START}{name!r} has {len(column)} rows in a batch of {rows}, so it cannot "
                f"be a column. It needs one value, vector or list for each row.{ERROR_END}"
            )
    batch = pa.record_batch(columns)
    _keepers[part[0]].setdefault(part[1], []).append(batch)
    return np.int64(batch.get_total_buffer_size() + _ARRAY_BYTES * len(arrays))


def _column(values: np.ndarray, splits: list[np.ndarray], sizes: list[int | None]) -> pa.Array:
    """Returns a copy of a dense or ragged tensor, whose memory TensorFlow may use again."""
    column = pa.array(values.flatten(), pa.binary() if values.dtype == object else None)
    for level, size in reversed([*enumerate(sizes)]):
        if size:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        elif level < len(splits):
            column = pa.ListArray.from_arrays(splits[level].astype(np.int32), column)
        else:
            *outer, length = values.shape[: level - len(splits) + 2]
            column = pa.ListArray.from_arrays(np.arange(math.prod(outer) + 1) * length, column)
    return column


def _write_part(part: np.ndarray, count: int, address: bytes) -> bytes:
    """Writes the first `count` batches of a part, and frees it. With none, the file has no column.

    It returns JSON: an error's text or `None`, the types, the rows, and the columns with no text.
    """
    batches = _keepers[part[0]].pop(part[1]) if count else []
    table = pa.Table.from_batches(batches[:count]) if count else pa.table({})
    try:
        types = ", ".join(f"{field.name}: {field.type}" for field in table.schema)
        return json.dumps([None, types, len(table), _write(table, address.decode())]).encode()
    except (OSError, tf.errors.OpError) as error:
        return json.dumps([str(error), "", 0, []]).encode()


def _write(table: pa.Table, address: str, binary: Collection[str] = ()) -> list[str]:
    """Writes a file with text, except in `binary` and in the columns that it returns."""
    columns, found = {}, []
    for name, column in zip(table.column_names, table.columns, strict=True):
        strings = pa.binary() if name in binary else pa.string()
        try:
            columns[name] = column.cast(_with_strings(column.type, strings))
        except pa.ArrowInvalid:
            columns[name] = column
            found.append(name)

    def write() -> None:
        with open_file(address, "wb") as file:
            pq.write_table(pa.table(columns), file)

    patiently(write)
    return found


def _with_strings(kind: pa.DataType, strings: pa.DataType) -> pa.DataType:
    if pa.types.is_nested(kind):
        return pa.list_(_with_strings(kind.value_type, strings), getattr(kind, "list_size", -1))
    return strings if kind in (pa.string(), pa.binary()) else kind
