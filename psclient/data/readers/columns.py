"""The columns that a CSV or Parquet dataset is asked for, and how Arrow's values become theirs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

Label = str | Sequence[str] | None

_PLAIN_STRINGS = (pa.string(), pa.binary())
_STRINGS = (
    *_PLAIN_STRINGS,
    pa.large_string(),
    pa.large_binary(),
    pa.string_view(),
    pa.binary_view(),
)


class Column(NamedTuple):
    """One column of a batch.

    Attributes:
        name: Its name, in the files and in the batch.
        dtype: The type of its values in the batch.
        default: What replaces a null, as bytes or a NumPy scalar. With `None` a null is an error.
        lists: The size of each level of lists around the values, or `None` where that varies.
        may_round: Whether a whole number may become the nearest float, since the user asked so.
    """

    name: str
    dtype: tf.DType
    default: Any
    lists: tuple[int | None, ...] = ()
    may_round: bool = True


class BadValue(Exception):
    """Says what is wrong with a column. Its text follows the names of the column and the file."""


def declared(name: Any, kind: Any, types: Any = tf.DType) -> Column:
    """Returns the column for one item of the argument `columns`. Any of `types` names a dtype."""
    try:
        if isinstance(kind, types):
            dtype, defaults = tf.as_dtype(kind), []
        else:
            with tf.init_scope():
                value = tf.convert_to_tensor(kind)
            dtype = value.dtype
            defaults = [*np.ravel(np.array(value.numpy(), dtype.as_numpy_dtype))]
        known = dtype in (tf.string, tf.bool, tf.float16, tf.float32, tf.float64)
        if isinstance(name, str) and len(defaults) < 2 and (known or dtype.is_integer):
            return Column(name, dtype, defaults[0] if defaults else None)
    except (TypeError, ValueError, tf.errors.OpError):
        pass
    raise ValueError(
        f"columns must map each name to a tf.DType or to a default, not {name!r} to {kind!r}. Give "
        "a dtype or one default value, for numbers, booleans or strings."
    )


def label_splitter(label: Label, names: Collection[str]) -> Callable[[dict[str, Any]], Any]:
    """Checks `label`, and returns what turns a dict of columns into the batch that `fit` takes."""
    if label is None:
        return lambda columns: columns
    labels = list(label) if isinstance(label, list | tuple) and label else [label]
    for name in labels:
        if not isinstance(name, str) or name not in names:
            raise ValueError(f"The label {name!r} is not one of the columns, {list(names)}.")

    def split(columns: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        features = {name: column for name, column in columns.items() if name not in labels}
        targets = columns[label] if isinstance(label, str) else {n: columns[n] for n in label}
        return features, targets

    return split


def is_string(kind: pa.DataType) -> bool:
    """Returns whether values of this Arrow type are text or bytes."""
    return kind in _STRINGS or pa.types.is_fixed_size_binary(kind)


def converted(array: pa.Array, column: Column, in_list: bool = False) -> pa.Array:
    """Returns an array in the column's type, with no null. Only plain strings stay categories."""
    is_plain = column.dtype == tf.string and not (column.lists or in_list)
    if isinstance(array, pa.DictionaryArray) and is_plain:
        _check_nulls(array, column)
        values, indexes = array.dictionary, array.indices
        if len(values) > len(indexes):  # keep those that are used
            used = indexes.dictionary_encode()
            values, indexes = values.take(used.dictionary), used.indices
        indexes = indexes.cast(pa.int32()).fill_null(len(values))
        values = pa.concat_arrays([values, pa.nulls(min(1, array.null_count), values.type)])
        return pa.DictionaryArray.from_arrays(indexes, converted(values, column), safe=False)
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    array = array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array
    # A NaN is missing too, and only some writers store it as a null.
    if pa.types.is_floating(array.type) and column.default is not None:
        array = pa.array(array.to_numpy(False), from_pandas=True)
    _check_nulls(array, column)
    if column.lists:
        size, inner = column.lists[0], column._replace(lists=column.lists[1:])
        if pa.types.is_null(array.type):
            array = pa.nulls(len(array), pa.list_(pa.null(), size or -1))
        lengths, items = pc.list_value_length(array).fill_null(size or 0), array.flatten()
        if size:  # a null list keeps its places, which the readers fill with nulls
            items = array.values.slice(array.offset * size, len(array) * size)
        splits = np.append(0, np.cumsum(lengths))
        return pa.LargeListArray.from_arrays(splits, converted(items, inner, True))
    try:
        values = _strings(array) if column.dtype == tf.string else _numbers(array, column)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise BadValue(
            f"is {array.type}, and does not fit {column.dtype.name}: {error}. Give it another "
            "dtype in columns, or a default of another type, such as np.int64(0) or 0.0."
        ) from None
    if not values.null_count or (column.default == b"" and array.type in _PLAIN_STRINGS):
        return values  # the readers leave a null string empty
    return pc.coalesce(values, pa.scalar(column.default, values.type))


def _check_nulls(array: pa.Array, column: Column) -> None:
    if column.default is None and array.null_count:
        kind = column.dtype.as_numpy_dtype.__name__  # NumPy 1 does not print a number's type
        example = f"{column.name!r}: " + ("''" if column.dtype == tf.string else f"np.{kind}(0)")
        raise BadValue(f"has a null. Give it a default, as in columns={{{example}}}.")


def _numbers(array: pa.Array, column: Column) -> pa.Array:
    """Returns the values as numbers or booleans. Only a float may be rounded."""
    kind, is_float = array.type, column.dtype.is_floating
    safe = not is_float or (pa.types.is_integer(kind) and not column.may_round)
    if pa.types.is_date(kind):
        array = array.cast(pa.date32()).view(pa.int32())
    elif pa.types.is_temporal(kind):  # as microseconds
        array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
        scale = {"s": 1_000_000, "ms": 1000, "us": 1}.get(kind.unit)
        array = pc.multiply_checked(array, scale) if scale else pc.divide(array, 1000)
    elif pa.types.is_floating(kind):
        array = array.cast(pa.float32()) if kind == pa.float16() else array
        if column.dtype.is_integer:
            _check_exact(array, kind)
    elif pa.types.is_decimal(kind):  # Arrow casts only wide ones, and may miss the nearest float
        array = array.cast(pa.decimal256(76, kind.scale))
        if not (kind.scale or column.may_round):
            array, safe = array.cast(pa.int64()), True
        elif is_float:
            array = array.cast(pa.string())
    target = pa.from_numpy_dtype(column.dtype.as_numpy_dtype)
    return array if array.type == target else array.cast(target, safe=safe)


def _strings(array: pa.Array) -> pa.Array:
    """Returns the values as bytes. A whole number is spelt the same, whatever its stored type."""
    if pa.types.is_floating(kind := array.type):
        array = array.cast(pa.float32()) if kind == pa.float16() else array
        whole = pc.if_else(
            pc.and_(pc.is_finite(array), pc.equal(pc.floor(array), array)), array, None
        )
        _check_exact(whole, kind)
        array = pc.coalesce(whole.cast(pa.int64()).cast(pa.string()), array.cast(pa.string()))
    if array.type not in _PLAIN_STRINGS:
        array = array.cast(pa.binary() if is_string(array.type) else pa.string())
    return array.view(pa.binary())


def _check_exact(floats: pa.Array, stored: pa.DataType) -> None:
    """Raises if a whole number is too large for the type in which it was stored."""
    largest = pc.max(pc.abs(floats)).as_py() or 0
    if largest >= 2 ** (np.finfo(stored.to_pandas_dtype()).nmant + 1):
        raise BadValue(
            f"has {largest:.0f} as a {stored}, which may be a rounded id. Store ids as integers: "
            'in pandas, the dtype "Int64" allows for missing ones.'
        )
