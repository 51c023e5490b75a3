"""Finds the separator and the columns of a CSV file, from its first bytes.

Files from spreadsheets are untidy. So this accepts a byte order mark, lines above the header, empty
rows, and column names that differ in case or spacing.
"""

from __future__ import annotations

import collections
import heapq
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from psclient.data.readers.csv.dialect import SPACES, Dialect, Row, decoded, unquoted
from psclient.data.readers.files import File
from psclient.data.readers.storage import (
    GZIP_START,
    HEAD_BYTES,
    Storage,
    read_head,
    refuse_other_kinds,
    storage_of,
)

_ROWS_TO_COMPARE = 20  # to find the separator of a file that has no header
_LONG_HEAD_BYTES = 1 << 19  # for a file whose first rows are long
_CR_LINE_ENDS = re.compile(rb"[^\r\n]*\r+[^\r\n]")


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
    text: str | None

    def __str__(self) -> str:
        """Returns the header in words, for an error message."""
        return f"the columns {list(self.names)} separated by {self.dialect.separator!r}"


class HeaderFinder:
    """Finds the `Header` of each file, for the arguments of one `from_csv` call."""

    def __init__(
        self,
        wanted: list[str],
        has_header: bool,
        separator: str | None,
        decimal: str,
        compression: str | None,
    ) -> None:
        self._wanted, self._has_header, self._compression = wanted, has_header, compression
        # A name in the file that is not exactly a wanted one counts if it is like only one of them.
        counts, self._exact = collections.Counter(map(_normalized, wanted)), {*wanted}
        self._alike = {key: name for name in wanted if counts[key := _normalized(name)] == 1}
        # The first of two separators that fit equally well is taken.
        usual = [",", ";", "\t", "|", "::"]
        if decimal == "," or (not has_header and len(wanted) > 1):
            usual = ["\t", "::", ";", "|", ","]
        self._dialects = [*map(Dialect, [separator] if separator else usual)]
        self._last_resort = [] if separator else [Dialect(SPACES)]

    def find(self, file: File) -> tuple[Storage, Header | None]:
        """Returns how a file is stored, and its header unless it has no rows."""
        path, storage = file.name, storage_of(file.name, self._compression)
        if storage == Storage.GZIP and self._compression is None:
            # A browser unpacks a download, and leaves its name.
            storage = storage if read_head(file, Storage.PLAIN, 3) == GZIP_START else Storage.PLAIN
        head = read_head(file, storage)
        if len(head) == HEAD_BYTES and head.count(b"\n") < _ROWS_TO_COMPARE:
            head = read_head(file, storage, _LONG_HEAD_BYTES)
        refuse_other_kinds(path, head)
        if b"\0" in head.partition(b"\n")[0] or head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise ValueError(f"{path} is not UTF-8 text. Save it as that, and not as UTF-16.")
        if _CR_LINE_ENDS.match(head):
            if storage != Storage.PLAIN:
                raise ValueError(f"{path} is compressed, and its lines end in CR alone. Unpack it.")
            storage, head = Storage.CR_LINES, head.replace(b"\r", b"\n")
        # The line end may finish a row that goes on beyond `head`.
        text = head.replace(b"\r", b"").removeprefix(b"\xef\xbb\xbf").decode("latin-1") + "\n"
        if self._dialects[0].empty_row.fullmatch(text):
            return storage, None
        return storage, (self._by_names if self._has_header else self._by_count)(path, text)

    def _by_names(self, path: str, text: str) -> Header:
        """Takes the first row that names all wanted columns, and that the next row agrees with."""
        first, closest, most = None, "", dict[str, list[int]]()
        for dialects in (self._dialects, self._last_resort):
            pairs = (_row_pairs(dialect, text) for dialect in dialects)
            for dialect, row, following in heapq.merge(*pairs, key=lambda pair: pair[1].line):
                names = [decoded(unquoted(field)).strip() for field in row.fields]
                if len(matches := self._matches(names)) < len(self._wanted):
                    if len(matches) > len(most) or not closest:
                        closest, most = decoded(row.text), matches
                    continue
                if twice := [name for name, found in matches.items() if len(found) > 1]:
                    raise ValueError(f"{path} has more than one column called {twice[0]!r}.")
                header = _header(dialect, row, names, [matches[name][0] for name in self._wanted])
                if following is None or _fits(following, len(header.names), header.width):
                    extent = len(following.fields) if following else 0
                    return header._replace(padded_width=max(header.width, extent))
                first = first or header
            if first:
                return first  # the worker will say what is wrong with the row that follows
        missing = [name for name in self._wanted if name not in most]
        raise ValueError(
            f"{path} has no header with {missing}. The likeliest line is {closest[:200]!r}. If the "
            "file has no header, pass header=False. For an unusual separator, pass separator=."
        )

    def _matches(self, names: list[str]) -> dict[str, list[int]]:
        """Returns the indexes of the `names` that stand for each wanted column that has any."""
        exact, alike = collections.defaultdict(list), collections.defaultdict(list)
        for index, name in enumerate(names):
            if name in self._exact:
                exact[name].append(index)
            elif (key := _normalized(name)) in self._alike:
                alike[self._alike[key]].append(index)
        return alike | exact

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
                f"pass separator=. The line is {decoded(row.text)[:200]!r}."
            )
        names = tuple(map(_normalized, self._wanted))
        fields = fitting[dialect][0].fields if fitting[dialect] else []
        if width > 1 and names == tuple(_normalized(decoded(field)) for field in fields):
            raise ValueError(f"{path} has a header that names its columns. Leave out header=False.")
        return Header(dialect, names, tuple(range(width)), width, max(width, len(fields)), 0, None)


def _header(dialect: Dialect, row: Row, names: list[str], indexes: Sequence[int]) -> Header:
    named = 1 + max(*indexes, *(index for index, name in enumerate(names) if name), 0)
    normalized, text = tuple(map(_normalized, names[:named])), row.text
    return Header(dialect, normalized, tuple(indexes), len(names), len(names), row.line, text)


def _data_rows(dialect: Dialect, text: str) -> Iterator[Row]:
    return (row for row in dialect.rows(text) if not dialect.empty_row.fullmatch(row.text))


def _row_pairs(dialect: Dialect, text: str) -> Iterator[tuple[Dialect, Row, Row | None]]:
    """Yields each row that is not empty, with the one after it."""
    rows: Iterator[Row | None] = itertools.chain(_data_rows(dialect, text), [None])
    return ((dialect, row, following) for row, following in itertools.pairwise(rows) if row)


def _fits(row: Row, fewest: int, width: int) -> bool:
    """Returns whether a row has enough fields, and none directly after the last column."""
    return len(row.fields) >= fewest and not any(map(unquoted, row.fields[width : width + 1]))


def _normalized(name: str) -> str:
    """Drops case and punctuation, so that "User ID", "user_id" and "userId" are equal."""
    return re.sub(r"[\W_]", "", name).casefold()
