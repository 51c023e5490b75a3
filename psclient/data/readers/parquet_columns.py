"""Decides which columns to read from some Parquet files, and the type that each has in a batch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from psclient.data.readers.parquet_files import File, Footer

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")  # an index with no name
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}")
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_STRINGS = (
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
)


class Column(NamedTuple):
    """One column of a batch.

    Attributes:
        name: Its name, in the files and in the batch.
        dtype: The type of its values in the batch.
        depth: How many levels of lists surround the values. Above 0, the column is ragged.
        default: What replaces a null, as bytes or a NumPy scalar. If it is `None`, a null is an
            error.
    """

    name: str
    dtype: tf.DType
    depth: int
    default: Any


def choose(columns: Any, files: Sequence[File], footers: Sequence[Footer]) -> list[Column]:
    """Returns the columns that the argument `columns` asks for, or raises if it cannot be met."""
    types = _types_by_column(files, footers)
    if columns is None:
        stored = [name for footer in footers for name in footer.types]
        found = [key for file in files for key in file.found_keys]
        columns = [name for name in dict.fromkeys(stored + found) if not _PANDAS_INDEX.match(name)]
    if not isinstance(columns, Mapping):
        listed = isinstance(columns, Iterable) and not isinstance(columns, str)
        columns = dict.fromkeys(columns) if listed else columns
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError(
            f'columns must be a list of names or a dict such as {{"age": 0}}, not {columns!r}.'
        )
    if unknown := [name for name in columns if name not in types]:
        raise ValueError(f"{files[0].name} has no column {unknown[0]!r}. It has {list(types)}.")
    with_rows = [f for f, footer in zip(files, footers, strict=True) if any(footer.group_rows)]
    return [_column(name, kind, types[name], with_rows) for name, kind in columns.items()]


def is_string(kind: pa.DataType) -> bool:
    """Returns whether values of this Arrow type are text or bytes."""
    return kind in _STRINGS or pa.types.is_fixed_size_binary(kind)


def _types_by_column(
    files: Sequence[File], footers: Sequence[Footer]
) -> dict[str, dict[str, pa.DataType]]:
    """Returns each column's type in each file that has it, by the file's name."""
    types: dict[str, dict[str, pa.DataType]] = {}
    text_keys = {
        key
        for file in files
        for key, value in file.folders.items()
        if value is not None and not _WHOLE_NUMBER.fullmatch(value)
    }
    for file, footer in zip(files, footers, strict=True):
        folders = {key: pa.string() if key in text_keys else pa.int64() for key in file.folders}
        for name, kind in (folders | footer.types).items():
            types.setdefault(name, {})[file.name] = kind
    return types


def _column(name: str, kind: Any, types: dict[str, pa.DataType], files: Sequence[File]) -> Column:
    """Returns one column. `kind` is a dtype, a default, or `None` to go by the files' `types`."""
    dtype, default = _dtype_and_default(name, kind)
    if default is None and (without := [file.name for file in files if file.name not in types]):
        raise ValueError(
            f"{without[0]} has no column {name!r}, which {next(iter(types))} has. Give it a "
            "default in columns, or leave it out."
        )
    # A file with no rows is never read, and its writer may have had to guess the types.
    types = {file.name: types[file.name] for file in files if file.name in types} or types
    examples = {each: file for file, each in types.items()}
    layouts = {each: _depth_and_dtype(name, each, file) for each, file in examples.items()}
    depth = max(levels for levels, _ in layouts.values())
    known = {each: layout for each, layout in layouts.items() if layout[1] is not None}
    dtypes = {found for _, found in known.values()}
    mixed = dtype is None and tf.string in dtypes and len(dtypes) > 1
    if mixed or any(levels != depth for levels, _ in known.values()):
        places = " and ".join(f"{each} in {examples[each]}" for each in known)
        advice = " Give it a dtype in columns." if mixed else ""
        raise ValueError(f"The column {name!r} is {places}.{advice}")
    if dtype is None:
        dtype = _common_dtype(dtypes)
        if dtype.is_floating:  # pandas writes each NaN as a null
            default = dtype.as_numpy_dtype("nan")
    return Column(name, dtype, depth, default)


def _dtype_and_default(name: str, kind: Any) -> tuple[tf.DType | None, Any]:
    """Returns what one value of the argument `columns` says."""
    if kind is None:
        return None, None
    try:
        if isinstance(kind, tf.DType | np.dtype | type):
            dtype, default = tf.as_dtype(kind), None
        else:
            with tf.init_scope():
                value = tf.reshape(kind, [])
            dtype, default = value.dtype, value.numpy()
        if dtype in (tf.string, tf.bool, tf.float16, tf.float32, tf.float64) or dtype.is_integer:
            return dtype, default
    except (TypeError, ValueError, tf.errors.OpError):
        pass
    raise ValueError(
        f"columns[{name!r}] must be a dtype or one default value, for numbers, booleans or "
        f"strings, not {kind!r}."
    )


def _depth_and_dtype(name: str, stored: pa.DataType, file: str) -> tuple[int, tf.DType | None]:
    """Returns the levels of lists in an Arrow type, and its values' dtype unless all are null."""
    depth, kind = 0, stored
    while isinstance(kind, (*_LISTS, pa.DictionaryType, pa.BaseExtensionType)):
        depth += isinstance(kind, _LISTS)
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    if pa.types.is_null(kind):
        return depth, None
    if pa.types.is_decimal(kind):  # some warehouses store ids so, and a float would round them
        return depth, tf.float64 if kind.scale else tf.int64
    if is_string(kind):
        return depth, tf.string
    if pa.types.is_temporal(kind):
        return depth, tf.int64
    if pa.types.is_primitive(kind):
        return depth, tf.as_dtype(kind.to_pandas_dtype())
    raise ValueError(
        f"The column {name!r} of {file} is {stored}, which no tensor can hold. Leave it out of "
        "columns."
    )


def _common_dtype(dtypes: set[Any]) -> tf.DType:
    """Returns the type that holds the values of all `dtypes`. A column of nulls is float32."""
    if len(dtypes) < 2:
        return next(iter(dtypes), tf.float32)
    common = tf.as_dtype(np.result_type(*(dtype.as_numpy_dtype for dtype in dtypes)))
    # NumPy takes a float for signed and unsigned together, which would round large ids.
    return tf.int64 if common.is_floating and not any(d.is_floating for d in dtypes) else common
