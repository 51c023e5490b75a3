"""Decides which columns to read from some Parquet files, and the type that each has in a batch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from psclient.data.readers.columns import Column, declared, is_string
from psclient.data.readers.files import File
from psclient.data.readers.parquet_blocks import Footer, folder_values

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")  # an index with no name
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}")
_LISTS = pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType


def choose(columns: Any, found: Sequence[tuple[File, Footer]]) -> list[Column]:
    """Returns the columns that the argument `columns` asks for, or raises if it cannot be met."""
    types = _types_by_column(found)
    if columns is None:
        names = [name for _, footer in found for name in footer.types]
        names += [key for file, _ in found for key in folder_values(file.below)]
        columns = [name for name in dict.fromkeys(names) if not _PANDAS_INDEX.match(name)]
    if isinstance(columns, Iterable) and not isinstance(columns, str | Mapping):
        columns = dict.fromkeys(columns)
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError(
            f'columns must be a list of names or a dict such as {{"age": 0}}, not {columns!r}.'
        )
    if found and (unknown := [name for name in columns if name not in types]):
        raise ValueError(f"{found[0][0].name} has no column {unknown[0]!r}. It has {list(types)}.")
    with_rows = [file.name for file, footer in found if any(footer.group_rows)]
    return [_column(name, kind, types.get(name, {}), with_rows) for name, kind in columns.items()]


def _types_by_column(found: Sequence[tuple[File, Footer]]) -> dict[str, dict[str, pa.DataType]]:
    """Returns each column's type in each file that has it, by the file's name."""
    types: dict[str, dict[str, pa.DataType]] = {}
    folders = [folder_values(file.path) for file, _ in found]
    pairs = (pair for each in folders for pair in each.items() if pair[1] is not None)
    text_keys = {key for key, value in pairs if not _WHOLE_NUMBER.fullmatch(value or "")}
    for (file, footer), keys in zip(found, folders, strict=True):
        in_path = {key: pa.string() if key in text_keys else pa.int64() for key in keys}
        for name, kind in (in_path | footer.types).items():
            types.setdefault(name, {})[file.name] = kind
    return types


def _column(name: str, kind: Any, types: dict[str, pa.DataType], files: list[str]) -> Column:
    """Returns one column. `kind` is a dtype, a default, or `None` to go by the files' `types`."""
    column = (
        Column(name, None, None)
        if kind is None
        else declared(name, kind, tf.DType | np.dtype | type)
    )
    if column.default is None and (without := [file for file in files if file not in types]):
        raise ValueError(
            f"{without[0]} has no column {name!r}, which {next(iter(types))} has. Give it a "
            "default in columns, or leave it out."
        )
    # A file with no rows is never read, and its writer may have had to guess the types.
    examples = {types[file]: file for file in files if file in types}
    examples = examples or {each: file for file, each in types.items()}
    layouts = {each: _lists_and_leaf(each) for each in examples}
    known = {each: pair for each, pair in layouts.items() if not pa.types.is_null(pair[1])}
    dtypes = {_dtype(name, each, leaf, examples[each]) for each, (_, leaf) in known.items()}
    depth = max((len(sizes) for sizes, _ in layouts.values()), default=0)
    advice = None
    if any(len(sizes) != depth for sizes, _ in known.values()):
        advice = "Store it as one type."
    elif kind is None and tf.string in dtypes and len(dtypes) > 1:
        advice = "Give it a dtype in columns."
    elif len({_unit(leaf, column.dtype) for _, leaf in known.values()} - {None}) > 1:
        advice = "Equal values would differ in a batch, so store it as one type."
    if advice:
        places = " and ".join(f"{each} in {examples[each]}" for each in known)
        raise ValueError(f"The column {name!r} is {places}. {advice}")
    levels = zip(*(sizes for sizes, _ in layouts.values() if len(sizes) == depth), strict=True)
    lists = tuple(sizes[0] if len({*sizes}) == 1 else None for sizes in levels)
    if kind is not None:
        return column._replace(lists=lists)
    dtype = _common_dtype(dtypes)
    default = dtype.as_numpy_dtype("nan") if dtype.is_floating else None  # pandas's NaN is a null
    return Column(name, dtype, default, lists, may_round=False)


def _lists_and_leaf(kind: pa.DataType) -> tuple[list[int | None], pa.DataType]:
    """Returns the fixed size, if any, of each level of lists in a type, and its values' type."""
    sizes = []
    while isinstance(
        kind, _LISTS | pa.FixedSizeListType | pa.DictionaryType | pa.BaseExtensionType
    ):
        if isinstance(kind, _LISTS | pa.FixedSizeListType):
            sizes.append(getattr(kind, "list_size", None))
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return sizes, kind


def _dtype(name: str, stored: pa.DataType, leaf: pa.DataType, file: str) -> tf.DType:
    if pa.types.is_decimal(leaf):  # some warehouses store ids so, and a float would round them
        return tf.float64 if leaf.scale else tf.int64
    if is_string(leaf):
        return tf.string
    if pa.types.is_primitive(leaf):
        return tf.int64 if pa.types.is_temporal(leaf) else tf.as_dtype(leaf.to_pandas_dtype())
    raise ValueError(
        f"The column {name!r} of {file} is {stored}, which no tensor can hold. Leave it out of "
        "columns."
    )


def _unit(leaf: pa.DataType, dtype: tf.DType | None) -> str | None:
    """Returns what values of a stored type count as `dtype`, or how they are spelt as strings."""
    is_time, name = pa.types.is_temporal(leaf), re.split(r"[\d[]", str(leaf))[0]
    if dtype != tf.string:
        return name if is_time else "number"
    if pa.types.is_decimal(leaf) and leaf.scale:
        return f"{leaf.scale} decimals"
    if is_string(leaf):
        return None
    return str(leaf) if is_time or pa.types.is_boolean(leaf) else "number"


def _common_dtype(dtypes: set[Any]) -> tf.DType:
    """Returns the type that holds the values of all `dtypes`. A column of nulls is float32."""
    if len(dtypes) < 2:
        return next(iter(dtypes), tf.float32)
    common = tf.as_dtype(np.result_type(*(dtype.as_numpy_dtype for dtype in dtypes)))
    # NumPy takes a float for signed and unsigned together, which would round large ids.
    return tf.int64 if common.is_floating and not any(d.is_floating for d in dtypes) else common
