"""The columns that `from_csv` is asked for, and the ops that turn their texts into values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.data.readers.csv.rows import Report

# How R, pandas, databases and spreadsheets write a missing number.
_MISSING = r"(?i)|NA|N/A|#NA|#N/A|<NA>|-?NaN|NULL|None|\\N"
_FLOAT = r"(?i)[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|infinity|nan)"
# R and numpy write whole numbers as 1e+05. Excel's 1.23457E+15 is an id that has lost its digits.
_WITH_EXPONENT = r"-?\d(?:\.\d+)?e\+\d+"
_TRUE, _FALSE = r"(?i)true|t|yes|y|1(?:\.0*)?", r"(?i)false|f|no|n|0(?:\.0*)?"
_NO_VALUE = "has no value. If that is normal, give the column a default in place of a type."
_DTYPES = (
    *(tf.string, tf.bool, tf.float16, tf.float32, tf.float64),
    *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32),
)


class Column(NamedTuple):
    """One wanted column. Its `default` is `None` if every row must have a value."""

    name: str
    dtype: tf.DType
    default: Any


def checked_columns(columns: Mapping[str, Any]) -> list[Column]:
    """Returns the `columns` argument as a list, or raises if it is wrong."""
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError(f'columns must be a dict such as {{"age": tf.int64}}, not {columns!r}.')
    return [_column(name, kind) for name, kind in columns.items()]


def parse(
    columns: Sequence[Column],
    texts: Sequence[tf.Tensor],
    lines: tf.Tensor,
    decimal: str,
    report: Report,
) -> dict[str, tf.Tensor]:
    """Returns the values of one batch by column. Columns of one type share their ops."""
    by_name = dict(zip((column.name for column in columns), texts, strict=True))
    values: dict[str, tf.Tensor] = {}
    for dtype in dict.fromkeys(column.dtype for column in columns):
        group = [column for column in columns if column.dtype == dtype]
        if dtype == tf.string:
            parsed = _strings(group, [by_name[column.name] for column in group], lines, report)
        else:
            stacked = tf.stack([by_name[column.name] for column in group])
            parsed = tf.unstack(_numbers(group, stacked, lines, decimal, report), len(group))
        values.update(zip((column.name for column in group), parsed, strict=True))
    return {column.name: tf.ensure_shape(values[column.name], [None]) for column in columns}


def _column(name: Any, kind: Any) -> Column:
    try:
        value = tf.zeros([0], kind) if isinstance(kind, tf.DType) else tf.convert_to_tensor(kind)
        defaults = np.ravel(np.array(value.numpy(), value.dtype.as_numpy_dtype)).tolist()
    except (TypeError, ValueError, tf.errors.OpError):
        value = None
    if not isinstance(name, str) or value is None or len(defaults) > 1:
        raise ValueError(
            f"columns must map each name to a tf.DType or to a default, not {name!r} to {kind!r}."
        )
    if value.dtype not in _DTYPES:
        raise ValueError(f"from_csv cannot read the column {name!r} as {value.dtype.name}.")
    return Column(name, value.dtype, defaults[0] if defaults else None)


def _strings(
    columns: Sequence[Column], texts: Sequence[tf.Tensor], lines: tf.Tensor, report: Report
) -> list[tf.Tensor]:
    """Strips each text. Only an empty one is missing, since "NA" is also a name and a country."""
    pairs = [*zip(columns, texts, strict=True)]
    if required := {column.name: text for column, text in pairs if column.default is None}:
        empty = tf.stack([*required.values()]) == ""
        _report_first(empty, [*required], lines, report, lambda *_: tf.constant(_NO_VALUE))
    return [
        tf.where(text == "", column.default, tf.strings.strip(text))
        if column.default
        else tf.strings.strip(text)
        for column, text in pairs
    ]


def _numbers(
    columns: Sequence[Column], texts: tf.Tensor, lines: tf.Tensor, decimal: str, report: Report
) -> tf.Tensor:
    """Parses a matrix that has the texts of one column in each row."""
    dtype, names = columns[0].dtype, [column.name for column in columns]
    has_default = tf.constant([[column.default is not None] for column in columns])
    defaults = np.array([[column.default or 0] for column in columns], dtype.as_numpy_dtype)
    pointed = texts
    if decimal != ".":  # a point is then a mark between thousands, or a mistake
        pointed = tf.strings.regex_replace(tf.strings.regex_replace(texts, r"\.", "?"), ",", ".")

    def describe(column: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
        text = tf.strings.strip(texts[column, row])
        problem = f"is not a valid {'float' if dtype.is_floating else dtype.name}: "
        message = problem + tf.strings.substr(text, 0, 200)
        for pattern, hint in _hints(dtype, decimal).items():
            message += tf.where(tf.strings.regex_full_match(text, pattern), f". {hint}", "")
        return tf.where(text == "", _NO_VALUE, message)

    def parse_any() -> tuple[tf.Tensor, tf.Tensor]:
        stripped = tf.strings.strip(pointed)
        missing = has_default & tf.strings.regex_full_match(stripped, _MISSING)
        values, valid = _any_spelling(stripped, dtype)
        _report_first(~(valid | missing), names, lines, report, describe)
        return values, missing

    empty = has_default & (texts == "")
    if dtype == tf.bool:
        values, missing = parse_any()
    else:
        usual = tf.reduce_all(empty | tf.strings.regex_full_match(pointed, _usual_spelling(dtype)))
        values, missing = tf.cond(usual, lambda: (_cast(pointed, ~empty, dtype), empty), parse_any)
    return tf.where(missing, defaults, values)


def _usual_spelling(dtype: tf.DType) -> str:
    """Returns what matches the numbers that are certain to be valid as they stand."""
    if dtype.is_floating:
        return _FLOAT.replace("|nan", "")
    return rf"{'' if dtype.is_unsigned else '-?'}\d{{1,{len(str(dtype.max)) - 1}}}"


def _any_spelling(texts: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the values of `texts`, and which of them are valid."""
    if dtype == tf.bool:
        true = tf.strings.regex_full_match(texts, _TRUE)
        return true, true | tf.strings.regex_full_match(texts, _FALSE)
    valid = tf.strings.regex_full_match(texts, _FLOAT)
    if dtype.is_floating:
        return _cast(texts, valid, dtype), valid
    rough = _cast(texts, valid, tf.float64)
    valid &= (rough >= float(dtype.min)) & (rough <= float(dtype.max))
    digits = tf.strings.regex_replace(texts, r"^\+|\.0*$", "")
    plain = valid & tf.strings.regex_full_match(digits, r"-?\d+")
    scaled = valid & tf.strings.regex_full_match(texts, _WITH_EXPONENT)
    scaled &= (rough == tf.floor(rough)) & (tf.abs(rough) <= 2.0**53)
    return tf.where(plain, _cast(digits, plain, dtype), tf.cast(rough, dtype)), plain | scaled


def _cast(texts: tf.Tensor, valid: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Parses the valid texts, and gives 0 for the others."""
    parsed_as = tf.int64 if dtype.is_integer else tf.float32 if dtype == tf.float16 else dtype
    return tf.cast(tf.strings.to_number(tf.where(valid, texts, "0"), parsed_as), dtype)


def _hints(dtype: tf.DType, decimal: str) -> dict[str, str]:
    """Returns advice for the bad values that each pattern matches."""
    hints = {_MISSING: "Give the column a default in place of a type, to allow missing values."}
    if decimal == ".":
        hints[r"[-+]?\d*,\d+"] = "If that is a decimal comma, set the decimal argument to a comma."
    if dtype.is_integer:
        hints[r"[-+]?\d*[.,]\d*[1-9]\d*"] = "Read the column as floats."
        hints[r"-?\d[.,]?\d*E\+\d+"] = "A spreadsheet has rounded it. Export the column as text."
    if dtype == tf.int32:
        hints[r"[-+]?\d{10,}"] = "Give the column the type tf.int64, or a default of np.int64."
    return hints


def _report_first(
    bad: tf.Tensor, names: list[str], lines: tf.Tensor, report: Report, describe: Any
) -> None:
    """Fails at the first bad entry of a matrix, which has one column's entries in each row."""

    def describe_row(row: tf.Tensor) -> tf.Tensor:
        column = tf.where(bad[:, row])[0, 0]
        return "column " + tf.gather(names, column) + ", " + describe(column, row)

    report(tf.reduce_any(bad, 0), lines, describe_row)
