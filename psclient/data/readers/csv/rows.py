"""Splits the lines of a CSV file into fields, with pyarrow.

pyarrow reads the standard form of RFC 4180, in which most lines are. Any other row is first
written anew in that form, or left out if it is empty or repeats the header.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from psclient.data.readers.csv.dialect import MORE_TEXT, SPACES, Row, decoded, is_quoted, unquoted
from psclient.data.readers.csv.headers import Header

_BOM = b"\xef\xbb\xbf"
_LONGEST_QUOTED_MB = 4
_PROOF_BYTES = 1 << 15  # of good rows, which show that a line does not lie within a quoted field
_BAD_QUOTE = (
    "is badly quoted. A quote that opens a field must be closed at its end, within "
    f"{_LONGEST_QUOTED_MB} MB, and any quote in between must be doubled"
)


class BadRow(Exception):
    """Has the number of a line within its shard, and what is wrong with the row there."""


def fields(
    blocks: Iterator[bytes], skip_lines: int, header: Header, types: list[pa.DataType]
) -> Iterator[tuple[list[pa.Array], np.ndarray, bool]]:
    """Yields the wanted columns, each row's line, and whether a text may have spaces around it.

    The columns have `types` for as long as pyarrow can read them so, and are then texts.
    """
    rest, line = b"", 1  # the lines of a row whose quote is still open, and the first one's number
    spaces = {*b" \t\v\f"} - {ord(header.dialect.standard_separator)}
    for block in itertools.chain(blocks, [b""]):
        text = rest + block
        if _BOM[:1] in text:
            text = text.removeprefix(_BOM).replace(b"\n" + _BOM, b"\n")
        if skip_lines >= line:
            *skipped, text = text.split(b"\n", skip_lines + 1 - line)
            line += len(skipped)
        starts = np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1)
        odd, longest = _odd_lines(text, starts, header), np.diff(starts).max(initial=0)
        if b"x" in text or b"X" in text:  # pyarrow reads 0x10 as a number
            types = []
        standard, kept, end = _standard(text, starts, odd, line, header, is_last=not block)
        texts = None
        if types:
            with contextlib.suppress(pa.ArrowInvalid):  # a number may be spelt in another way
                texts = _parse(standard, header, types, longest)
        if texts is None:
            types = []
            try:
                texts = _parse(standard, header, types, longest)
            except pa.ArrowInvalid:  # a row has other fields
                every = range(len(starts) - 1)
                standard, kept, end = _standard(text, starts, every, line, header, not block)
                texts = _parse(standard, header, types, longest)
        if texts:
            yield texts, line + kept, b'"' in standard or any(each in standard for each in spaces)
        rest, line = text[starts[end] :], line + end
        if len(rest) > _LONGEST_QUOTED_MB << 20:
            raise BadRow(line, f"{_BAD_QUOTE}: {rest[:200].decode(errors='replace')}")


def row_start(header: Header, data: bytes) -> int | None:
    """Returns the end of a row that is certain not to lie within a quoted field.

    If it is wrong after all, the range before it ends with an open quote, which is an error.
    """
    start = data.find(b"\n") + 1
    if not start or b'"' not in data:
        return start or None
    dialect, text = header.dialect, data.decode("latin-1").replace("\r", " ") + MORE_TEXT
    # Where quoted lines hold no separator, one row with all its fields is proof enough.
    proof = 0 if not dialect.quotes_reliably and header.width > 1 else _PROOF_BYTES
    while start:
        end, first_end = start, None
        for row in dialect.rows(text, start):
            if not _is_plainly_right(row, header):
                break
            end += len(row.text) + 1
            first_end = first_end or end
            if end - first_end >= proof:
                return first_end
        start = text.find("\n", end) + 1
    return None


def _is_plainly_right(row: Row, header: Header) -> bool:
    """Returns whether a row has the right fields, and no quote that could be another row's."""
    bare = [field.strip() for field in row.fields if unquoted(field) == field.strip()]
    if not header.dialect.quotes_reliably:
        suspect = "\n" in row.text or any(field.startswith('"') for field in bare)
    elif not row.text.strip():
        return True
    else:
        suspect = any('"' in field for field in bare)
    return not suspect and len(header.names) <= len(row.fields) <= header.padded_width


def _odd_lines(text: bytes, starts: np.ndarray, header: Header) -> list[int]:
    """Returns the index of each line that pyarrow cannot take as it is."""
    dialect, count = header.dialect, len(starts) - 1
    if dialect.separator == SPACES:
        return [*range(count)]
    lines = pa.Array.from_buffers(
        pa.large_binary(), count, [None, *map(pa.py_buffer, (starts, text))]
    )
    odd = pc.equal(lines, header.text.encode("latin-1") + b"\n" if header.text else b"")
    firsts = np.bincount(np.frombuffer(text, np.uint8)[starts[:-1]]).nonzero()[0]
    if {*firsts} & {*b'\t\n\f ,;|"', dialect.separator.encode()[0]}:  # a row may be empty
        odd = pc.or_(odd, pc.match_substring_regex(lines, f"^{dialect.empty_row.pattern}$"))
    if b'"' in text or dialect.separator != dialect.standard_separator:
        odd = pc.or_(odd, pc.invert(pc.match_substring_regex(lines, dialect.standard_line)))
    return pc.indices_nonzero(odd).to_pylist()


def _standard(
    text: bytes,
    starts: np.ndarray,
    odd: Sequence[int],
    line: int,
    header: Header,
    is_last: bool,
) -> tuple[bytes, np.ndarray, int]:
    """Returns the rows in standard form, each one's first line, and how many lines they use."""
    kept, parts, done = np.ones(len(starts) - 1, bool), [], 0
    if not odd:
        return header.dialect.standard(text), np.arange(len(kept)), len(kept)
    latin, offsets = text.decode("latin-1") + MORE_TEXT * (not is_last), starts.tolist()
    for index in (index for index in odd if index >= done):
        parts.append(header.dialect.standard(text[offsets[done] : offsets[index]]))
        if not (row := next(header.dialect.rows(latin, offsets[index]), None)):
            kept, done = kept[:index], index
            break
        done, is_data = index + row.line, not header.dialect.empty_row.fullmatch(row.text)
        if is_data := is_data and row.text != header.text:
            parts.append(_rewritten(row, line + index, header).encode("latin-1"))
        if index + is_data < done:
            kept[index + is_data : done] = False
    parts.append(header.dialect.standard(text[offsets[done] : offsets[len(kept)]]))
    return b"".join(parts), np.flatnonzero(kept), len(kept)


def _rewritten(row: Row, line: int, header: Header) -> str:
    """Returns a row with each field in quotes, or raises if it is wrong."""
    found, separator = row.fields, header.dialect.standard_separator
    if '"' in row.text:
        opened = (field for field in found if field.lstrip(" ").startswith('"'))
        if header.dialect.quotes_reliably and not all(map(is_quoted, opened)):
            raise BadRow(line, f"{_BAD_QUOTE}: {decoded(row.text[:200])}")
        found = [f.strip(" ")[1:-1] if is_quoted(f) else f.replace('"', '""') for f in found]
    count, stray = len(found), "".join(found[header.width : header.width + 1]).strip(" ")
    if stray or not len(header.names) <= count <= header.padded_width:
        problem = f"has {count} fields, and not {len(header.names)}"
        raise BadRow(line, f"{problem}: {decoded(row.text[:200])}")
    found[header.width :] = []
    return (
        '"'
        + f'"{separator}"'.join(found)
        + '"'
        + separator * (header.padded_width - len(found))
        + "\n"
    )


def _parse(
    standard: bytes, header: Header, types: list[pa.DataType], longest_line: int
) -> list[pa.Array]:
    """Returns the wanted columns, in which an empty text is null."""
    if not standard:
        return []
    names = [*map(str, range(header.padded_width))]
    wanted, stray = [names[index] for index in header.indexes], names[header.width :][:1]
    quoted = b'"' in standard  # if not, it is quick to find the pieces that fit in a CPU's cache
    size = len(standard) + 1 if quoted else max(1 << 19, 2 * int(longest_line))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(standard),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=size, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=header.dialect.standard_separator,
            quote_char=quoted and '"',
            newlines_in_values=quoted,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(wanted + stray, pa.string())
            | dict(zip(wanted, types, strict=False)),
            null_values=[""],
            strings_can_be_null=True,
            include_columns=wanted + stray,
        ),
    )
    if stray and table.column(-1).null_count < len(table):
        raise pa.ArrowInvalid("A row has a field directly after the last column.")
    return [column.chunk(0) for column in table.combine_chunks().columns[: len(wanted)]]
