"""Turns the texts of one CSV column into values, however they are spelt."""

from __future__ import annotations

import bisect
import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from psclient.data.readers.columns import Column
from psclient.data.readers.csv.rows import BadRow

# How R, pandas, databases and spreadsheets write a missing number.
_MISSING = r"(?i)^(|NA|N/A|#NA|#N/A|<NA>|-?NaN|NULL|None|\\N)$"
# R and numpy write whole numbers as 1e+05. Excel's 1.23457E+15 is an id that has lost its digits.
_WITH_EXPONENT = r"^-?\d(\.\d+)?e\+\d+$"
_TRUE, _FALSE = r"(?i)^(true|t|yes|y|1(\.0*)?)$", r"(?i)^(false|f|no|n|0(\.0*)?)$"
_NO_VALUE = "has no value. If that is normal, give the column a default in place of a type."


def arrow_type(column: Column) -> pa.DataType:
    """Returns the type as which pyarrow can read a column's usual spelling."""
    if column.dtype in (tf.string, tf.bool):
        return pa.string()
    return pa.from_numpy_dtype(
        np.float32 if column.dtype == tf.float16 else column.dtype.as_numpy_dtype
    )


def parse(
    texts: pa.Array, column: Column, decimal: str, lines: np.ndarray, padded: bool
) -> pa.Array:
    """Returns the values, with a null for each that is missing, or raises `BadRow`."""
    if (values := _values(texts, column, decimal, padded)) is not None:
        return values
    row = bisect.bisect(
        range(len(texts)),
        False,
        key=lambda n: _values(texts[: n + 1], column, decimal, True) is None,
    )
    field = texts.cast(pa.string()).view(pa.binary())[row].as_py() or b""
    text = field.strip()[:200].decode(errors="replace")
    kind = "float" if column.dtype.is_floating else column.dtype.name
    hints = [
        f". {hint}" for form, hint in _hints(column.dtype, decimal) if re.fullmatch(form, text)
    ]
    problem = f"is not a valid {kind}: {text}{''.join(hints)}" if text else _NO_VALUE
    raise BadRow(lines[row], f"column {column.name}, {problem}")


def _values(texts: pa.Array, column: Column, decimal: str, padded: bool) -> pa.Array | None:
    """Returns the values, or `None` if any is bad. Only an empty string is missing, and no "NA"."""
    if column.default is None and texts.null_count:
        return None
    if texts.type != pa.string():
        return texts
    texts = pc.ascii_trim_whitespace(texts) if padded else texts
    if column.dtype == tf.string:
        return texts
    target, letters = arrow_type(column), bytes(texts.buffers()[2] or b"").lower()
    if decimal != ".":  # a point is then a mark between thousands, or a mistake
        texts = pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
    # Arrow reads 0x10 as a number. A cast that fails is slow, and a point shows that one would.
    if b"x" not in letters and (
        column.dtype.is_floating or (column.dtype.is_integer and b"." not in letters)
    ):
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(target)
    if column.dtype == tf.bool and len(letters) == len(texts) and not letters.strip(b"01"):
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(pa.bool_())
    texts = texts.view(pa.binary())  # which need not be UTF-8
    if column.default is not None:
        texts = pc.if_else(pc.match_substring_regex(texts, _MISSING), None, texts)
    if column.dtype == tf.bool:
        true, false = (pc.match_substring_regex(texts, form) for form in (_TRUE, _FALSE))
        return None if pc.or_(true, false).false_count else true
    if pc.match_substring_regex(texts, r"[xX]|^\+[-+]").true_count:
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        if column.dtype.is_floating:
            return texts.cast(pa.float64()).cast(target)
        scaled = pc.if_else(pc.match_substring_regex(texts, _WITH_EXPONENT), texts, None)
        if (pc.max(pc.abs(scaled := scaled.cast(pa.float64()))).as_py() or 0) <= 2**53:
            digits = pc.replace_substring_regex(texts, r"^\+|\.0*$", "")
            digits = pc.if_else(scaled.is_null(), digits, None)
            return pc.coalesce(digits.cast(target), scaled.cast(target))
    return None


def _hints(dtype: tf.DType, decimal: str) -> list[tuple[str, str]]:
    """Returns advice for the bad values that each pattern matches."""
    hints = {_MISSING: "Give the column a default in place of a type, to allow missing values."}
    if decimal == ".":
        hints[r"[-+]?\d*,\d+"] = "If that is a decimal comma, set the decimal argument to a comma."
    if dtype.is_integer:
        hints[r"[-+]?\d*[.,]\d*[1-9]\d*"] = "Read the column as floats."
        hints[r"-?\d[.,]?\d*E\+\d+"] = "A spreadsheet has rounded it. Export the column as text."
    if dtype == tf.int32:
        hints[r"[-+]?\d{10,}"] = "Give the column the type tf.int64, or a default of np.int64."
    return [*hints.items()]
