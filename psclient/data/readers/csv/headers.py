"""Finds the separator and the columns of a CSV file, from its first bytes.

Files from spreadsheets are untidy. So this accepts a byte order mark, lines above the header, empty
rows, and column names that differ in case or spacing.
"""

from __future__ import annotations

import heapq
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from psclient.data.readers.csv.dialect import SPACES, Dialect, Row, unquoted

_ROWS_TO_COMPARE = 20  # to find the separator of a file that has no header


class Header(NamedTuple):
    """The layout of one CSV file.

    Attributes:
        dialect: Its separator and grammar.
        names: The normalized names of its columns, up to the last that has one.
        indexes: Those of the wanted columns, in the order that the user gave them.
        width: How many columns it has, with any at the end that have no name.
        padded_width: How many fields its first row has, if that is more.
        lines: How many lines come before its data.
        text: The header's row. It is `None` if there is none.
    """

    dialect: Dialect
    names: tuple[str, ...]
    indexes: tuple[int, ...]
    width: int
    padded_width: int
    lines: int
    text: bytes | None

    def __str__(self) -> str:
        """Returns the header in words, for an error message."""
        return f"the columns {list(self.names)} separated by {self.dialect.separator!r}"


class HeaderFinder:
    """Finds the `Header` of each file, for the arguments of one `from_csv` call."""

    def __init__(
        self, wanted: list[str], has_header: bool, separator: str | None, decimal: str
    ) -> None:
        self._wanted = wanted
        self._has_header = has_header
        # The first of two separators that fit equally well is taken.
        usual = [",", ";", "\t", "|", "::"]
        if decimal == "," or (not has_header and len(wanted) > 1):
            usual = ["\t", "::", ";", "|", ","]
        self._dialects = [*map(Dialect, [separator] if separator else usual)]
        self._last_resort = [] if separator else [Dialect(SPACES)]

    def find(self, path: str, head: bytes) -> Header | None:
        """Returns the header of a file that begins with `head`, or `None` if it has no rows.

        The lines of `head` end in LF, and it has no CR.
        """
        if b"\0" in head.partition(b"\n")[0] or head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise ValueError(f"{path} is not UTF-8 text. Save it as that, and not as UTF-16.")
        text = head.removeprefix(b"\xef\xbb\xbf").decode("latin-1")
        if re.fullmatch(self._dialects[0].empty_row, text):
            return None
        text += "\n"  # which may end a row that goes on beyond `head`
        return self._by_names(path, text) if self._has_header else self._by_count(path, text)

    def _by_names(self, path: str, text: str) -> Header:
        """Takes the first row that names all wanted columns, and that the next row agrees with."""
        first, closest, missing = None, "", self._wanted
        for dialects in (self._dialects, self._last_resort):
            pairs = heapq.merge(*(_row_pairs(each, text) for each in dialects), key=_line_of)
            for dialect, row, following in pairs:
                names = [_decoded(unquoted(field)).strip() for field in row.fields]
                matches = {name: _matching(name, names, self._wanted) for name in self._wanted}
                if absent := [name for name, found in matches.items() if not found]:
                    if len(absent) < len(missing) or not closest:
                        closest, missing = _decoded(row.text), absent
                    continue
                if twice := [name for name, found in matches.items() if len(found) > 1]:
                    raise ValueError(f"{path} has more than one column called {twice[0]!r}.")
                header = _header(dialect, row, names, [found[0] for found in matches.values()])
                if following is None or _fits(following, len(header.names), header.width):
                    extent = len(following.fields) if following else 0
                    return header._replace(padded_width=max(header.width, extent))
                first = first or header
            if first:
                return first  # the worker will say what is wrong with the row that follows
        raise ValueError(
            f"{path} has no header with {missing}. The likeliest line is {closest[:200]!r}. If the "
            "file has no header, pass header=False. For an unusual separator, pass separator=."
        )

    def _by_count(self, path: str, text: str) -> Header:
        """Takes the separator that gives the most rows as many fields as there are columns."""
        width, dialects = len(self._wanted), [*self._dialects, *self._last_resort]
        samples = {
            dialect: [*itertools.islice(_data_rows(dialect, text), _ROWS_TO_COMPARE)]
            for dialect in (dialects if width > 1 else dialects[:1])
        }
        fitting = {d: [r for r in rows if _fits(r, width, width)] for d, rows in samples.items()}
        dialect = max(fitting, key=lambda each: len(fitting[each]))
        if not fitting[dialect] and any(samples.values()):
            rows = [rows[0] for rows in samples.values() if rows]
            row = max(rows[: len(self._dialects)], key=lambda each: len(each.fields))
            raise ValueError(
                f"{path}, line {row.line}, has {len(row.fields)} fields, but columns has {width}. "
                "With header=False it must name every column, in order. For an unusual separator, "
                f"pass separator=. The line is {_decoded(row.text)[:200]!r}."
            )
        names = tuple(map(_normalized, self._wanted))
        fields = fitting[dialect][0].fields if fitting[dialect] else []
        if width > 1 and names == tuple(_normalized(_decoded(field)) for field in fields):
            raise ValueError(f"{path} has a header that names its columns. Leave out header=False.")
        return Header(dialect, names, tuple(range(width)), width, max(width, len(fields)), 0, None)


def _header(dialect: Dialect, row: Row, names: list[str], indexes: Sequence[int]) -> Header:
    named = 1 + max(*indexes, *(index for index, name in enumerate(names) if name), 0)
    normalized, text = tuple(map(_normalized, names[:named])), row.text.encode("latin-1")
    return Header(dialect, normalized, tuple(indexes), len(names), len(names), row.line, text)


def _data_rows(dialect: Dialect, text: str) -> Iterator[Row]:
    return (row for row in dialect.rows(text) if not re.fullmatch(dialect.empty_row, row.text))


def _row_pairs(dialect: Dialect, text: str) -> Iterator[tuple[Dialect, Row, Row | None]]:
    """Yields each row that is not empty, with the one after it."""
    rows: Iterator[Row | None] = itertools.chain(_data_rows(dialect, text), [None])
    return ((dialect, row, following) for row, following in itertools.pairwise(rows) if row)


def _line_of(pair: tuple[Dialect, Row, Row | None]) -> int:
    return pair[1].line


def _fits(row: Row, fewest: int, width: int) -> bool:
    """Returns whether a row has enough fields, and none directly after the last column."""
    return len(row.fields) >= fewest and not any(map(unquoted, row.fields[width : width + 1]))


def _matching(name: str, names: list[str], wanted: list[str]) -> list[int]:
    """Returns the indexes of the header's `names` that are `name`.

    If none is exactly that, normalized names are compared, unless two wanted columns have the same
    normalized name.
    """
    exact = [index for index, each in enumerate(names) if each == name]
    if exact or [*map(_normalized, wanted)].count(_normalized(name)) > 1:
        return exact
    return [index for index, each in enumerate(names) if _normalized(each) == _normalized(name)]


def _normalized(name: str) -> str:
    """Drops case and punctuation, so that "User ID", "user_id" and "userId" are equal."""
    return re.sub(r"[\W_]", "", name).casefold()


def _decoded(text: str) -> str:
    """Reads as UTF-8 the bytes that were decoded as Latin-1."""
    return text.encode("latin-1").decode(errors="replace")
