"""The ops that turn a shard's lines into batches of rows in the standard form of RFC 4180.

That form is all that `tf.io.decode_csv` reads. Most chunks of lines are in it already, which one
regular expression shows. Any other chunk is split into tokens, and its rows are written anew.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from psclient.data.readers.csv.dialect import MORE_TEXT
from psclient.data.readers.csv.headers import Header
from psclient.tfcompat.data import dataset_steps

Report = Callable[[tf.Tensor, tf.Tensor, Callable[[tf.Tensor], tf.Tensor]], None]
"""Fails if any row is bad. It takes a flag and a line number for each row, and a function that
says what is wrong with the row of an index."""

_TOKEN_END = "\u0100"  # no byte decodes to it
_LONGEST_QUOTED_MB = 4


class _Rows(NamedTuple):
    """The rows of one chunk.

    Attributes:
        standard: Each row in the standard form.
        original: Each row as the file has it.
        lines: The number of each row's first line, and then that of the line after the last row.
        open_text: The lines of a last row whose quote is still open.
    """

    standard: tf.Tensor
    original: tf.Tensor
    lines: tf.Tensor
    open_text: tf.Tensor


def standard_separator(header: Header) -> str:
    """Returns the separator of the rows that `row_batches` gives."""
    return header.dialect.separator if _standard_row(header) else ","


def row_batches(
    chunks: tf.data.Dataset,
    skip_lines: tf.Tensor,
    header: Header,
    batch_size: int,
    report: Report,
) -> tf.data.Dataset:
    """Returns batches of rows with their line numbers, which count from the shard's start.

    Every row has a field for each named column. Empty rows and repeats of the header are left out.
    """
    pattern = _standard_row(header)

    def take_rows(
        state: tuple[tf.Tensor, tf.Tensor], chunk: tuple[tf.Tensor, tf.Tensor]
    ) -> tuple[tuple[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        (open_text, line), (lines, is_last) = state, chunk
        skipped = tf.clip_by_value(skip_lines + 1 - line, 0, tf.size(lines, tf.int64))
        lines, line = tf.strings.regex_replace(lines[skipped:], "^\ufeff", ""), line + skipped

        def rewritten() -> _Rows:
            text = open_text + tf.strings.reduce_join(lines + "\n")
            return _rewrite(text, line, is_last, header, report)

        def unchanged() -> _Rows:
            return _Rows(lines, lines, line + tf.range(tf.size(lines, tf.int64) + 1), open_text)

        if pattern:
            fits = tf.strings.regex_full_match(lines, rf"{pattern}|[\s,;|]*")
            rows = tf.cond(tf.reduce_all(fits) & (open_text == ""), unchanged, rewritten)
        else:
            rows = rewritten()
        kept = tf.where(_is_data(rows.original, header))[:, 0]
        found = tf.gather(tf.reshape(rows.standard, [-1]), kept), tf.gather(rows.lines, kept)
        return (tf.reshape(rows.open_text, []), rows.lines[-1]), found

    end = tf.data.Dataset.from_tensors((tf.constant([], tf.string), True))
    flagged = tf.data.Dataset.zip(chunks, tf.data.Dataset.from_tensors(False).repeat())
    start = tf.constant(""), tf.ones([], tf.int64)
    rows = dataset_steps.scan(flagged.concatenate(end), start, take_rows)
    return rows.filter(lambda found, _: tf.size(found) > 0).rebatch(batch_size)


def _standard_row(header: Header) -> str | None:
    extras = header.padded_width - header.width
    return header.dialect.standard_row(len(header.names), header.width, extras)


def _is_data(rows: tf.Tensor, header: Header) -> tf.Tensor:
    is_data = ~tf.strings.regex_full_match(rows, header.dialect.empty_row)
    return is_data if header.text is None else is_data & (rows != header.text)


def _rewrite(
    text: tf.Tensor, line: tf.Tensor, is_last: tf.Tensor, header: Header, report: Report
) -> _Rows:
    """Finds the rows in `text`, whose first line has the number `line`, and quotes every field."""
    dialect = header.dialect
    latin = tf.strings.unicode_transcode(text, "ISO-8859-1", "UTF-8")
    latin += tf.where(is_last, "", MORE_TEXT)
    marked = tf.strings.regex_replace(latin, dialect.token, rf"\0{_TOKEN_END}")
    tokens = tf.strings.split(marked, _TOKEN_END)[:-1]
    ends_row = tf.strings.substr(tokens, -1, 1) == "\n"
    splits = _from_zero(tf.cast(tf.where(ends_row)[:, 0], tf.int32) + 1)
    tokens, ends_row = tokens[: splits[-1]], ends_row[: splits[-1]]

    # A letter of the tokens is a byte of `text`, from which the values are taken unchanged.
    lengths = tf.strings.length(tokens, unit="UTF8_CHAR")
    offsets = _from_zero(tf.cumsum(lengths))
    end_lengths = tf.where(ends_row, 1, len(dialect.latin_separator))
    fields = tf.strings.substr(text[None], offsets[:-1], lengths - end_lengths)
    starts = tf.gather(offsets, splits)
    original = tf.strings.substr(text[None], starts[:-1], starts[1:] - starts[:-1] - 1)
    open_text = tf.strings.substr(text, starts[-1], -1)
    unbroken = tf.strings.regex_replace(original, "\n", "")
    breaks = tf.strings.length(original) - tf.strings.length(unbroken)
    lines = line + tf.cast(_from_zero(tf.cumsum(breaks + 1)), tf.int64)

    is_quoted = tf.strings.regex_full_match(tokens, dialect.quoted_token)
    newly_quoted = '"' + tf.strings.regex_replace(fields, '"', '""') + '"'
    fields = tf.where(is_quoted, tf.strings.strip(fields), newly_quoted)
    misquoted = ~is_quoted & tf.strings.regex_full_match(tokens, '(?s) *".*')
    row_of = tf.cumsum(tf.cast(ends_row, tf.int32), exclusive=True)
    counts = splits[1:] - splits[:-1]
    stray = tf.range(splits[-1]) - tf.gather(splits, row_of) == header.width
    stray &= ~tf.strings.regex_full_match(fields, '" *"')

    def any_in_row(flags: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(tf.cast(flags, tf.int32), row_of, tf.size(counts)) > 0

    bad_quote = any_in_row(misquoted & dialect.quotes_reliably)
    bad_count = any_in_row(stray) | (counts < len(header.names)) | (counts > header.padded_width)
    bad = (bad_quote | bad_count) & _is_data(original, header)
    too_long = tf.strings.length(open_text) > _LONGEST_QUOTED_MB << 20

    def describe(row: tf.Tensor) -> tf.Tensor:
        count = tf.strings.as_string(_with_last(counts, 0)[row])
        problem = tf.where(
            _with_last(bad_quote, True)[row],
            f"is badly quoted. A quote that opens a field must be closed at its end, within "
            f"{_LONGEST_QUOTED_MB} MB, and any quote in between must be doubled",
            "has " + count + f" fields, and not {len(header.names)}",
        )
        return problem + ": " + tf.strings.substr(_with_last(original, open_text)[row], 0, 200)

    report(_with_last(bad, too_long), lines, describe)
    separator = standard_separator(header)
    standard = tf.strings.unsorted_segment_join(fields, row_of, tf.size(counts), separator)
    return _Rows(standard, original, lines, open_text)


def _from_zero(numbers: tf.Tensor) -> tf.Tensor:
    return tf.concat([[0], numbers], 0)


def _with_last(vector: tf.Tensor, last: object) -> tf.Tensor:
    return tf.concat([vector, [last]], 0)
