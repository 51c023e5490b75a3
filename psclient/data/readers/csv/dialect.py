"""The grammar of a CSV file's rows, as regular expressions that both Python and RE2 understand.

A *token* is one field with the separator or line end that follows it. The expressions are applied
to bytes that were decoded as Latin-1, so that they work on a file in any 8-bit encoding.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

SPACES = " "
"""The separator that stands for any run of spaces."""

MORE_TEXT = "\u0101"
"""Follows text that is not the end of its shard. No byte decodes to it."""


class Row(NamedTuple):
    """One row, as the client reads it.

    Attributes:
        line: The number of its last line, counted from 1.
        text: All of it but its line end.
        fields: Its fields, each with any quotes that it has.
    """

    line: int
    text: str
    fields: list[str]


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The grammar that goes with one separator.

    A field is quoted if it begins and ends with a quote, and has only doubled quotes in between.
    Any other field is taken as it stands.
    """

    separator: str

    @property
    def latin_separator(self) -> str:
        """The separator, as it appears in text that was decoded as Latin-1."""
        return self.separator.encode().decode("latin-1")

    @property
    def quotes_reliably(self) -> bool:
        """Whether such files are written with quoting, so that a first quote must be closed.

        Files with tabs or bars are often written with none. There a quoted field may span lines
        only if it has no separator, so that two stray quotes never swallow the rows between them.
        """
        return self.separator in (",", ";", SPACES)

    @property
    def quoted_token(self) -> str:
        """Matches a token whose field is quoted."""
        if self.quotes_reliably:
            return f' *"{_quoted_text()}" *{self._end}'
        one_line = _quoted_text(r"\n")
        return f' *"(?:{one_line}|{self._text_across_lines})" *{self._end}'

    @property
    def token(self) -> str:
        """Matches any token, or else a quoted field that is still open at `MORE_TEXT`."""
        padding = " *" if self.separator == SPACES else ""
        still_open = f' *"{self._text_across_lines}{MORE_TEXT}'
        return rf"{self.quoted_token}|{still_open}|{padding}[^\n]*?{self._end}"

    @property
    def empty_row(self) -> str:
        """Matches a row that is skipped. Positions count batches without these, so it must stay."""
        return rf'(?:[\t\n\f\r ,;|"]|{_escaped(self.separator)})*'

    def standard_row(self, fewest: int, most: int, empty_extras: int) -> str | None:
        """Returns what matches a row that `tf.io.decode_csv` reads as it is, if there are any.

        The row has from `fewest` to `most` fields, and then up to `empty_extras` empty ones.
        """
        largest_repeat = 1000  # that RE2 allows
        if len(self.latin_separator) > 1 or self.separator == SPACES:
            return None
        if max(most, empty_extras) > largest_repeat:
            return None
        separator = _escaped(self.separator)
        field = f'(?:"{_quoted_text()}"|[^"{separator}]*)'
        extras = f"(?:{separator}){{0,{empty_extras}}}"
        return f"{field}(?:{separator}{field}){{{fewest - 1},{most - 1}}}{extras}"

    def rows(self, text: str, start: int = 0) -> Iterator[Row]:
        """Yields each row from `start` on that has its line end. It stops at an open quote."""
        fields, line, offset = [], 0, start
        while token := self._tokens.match(text, offset):
            offset = token.end()
            if not token[0].endswith("\n"):
                fields.append(token[0].removesuffix(self.latin_separator))
                continue
            row = text[start : offset - 1]
            line += 1 + row.count("\n")
            yield Row(line, row, [*fields, token[0][:-1]])
            fields, start = [], offset

    @functools.cached_property
    def _tokens(self) -> re.Pattern[str]:
        return re.compile(self.token)

    @property
    def _end(self) -> str:
        return r"(?: *\n| +)" if self.separator == SPACES else rf"(?:{self._separator}|\n)"

    @property
    def _separator(self) -> str:
        return _escaped(self.latin_separator)

    @property
    def _text_across_lines(self) -> str:
        return _quoted_text("" if self.quotes_reliably else _escaped(self.latin_separator[0]))


def unquoted(field: str) -> str:
    """Returns a field's value, without the spaces and any quotes around it."""
    field = field.strip(" \t")
    is_quoted = re.fullmatch(f'"{_quoted_text()}"', field)
    return field[1:-1].replace('""', '"') if is_quoted else field


def _quoted_text(excluded: str = "") -> str:
    """Returns what matches the text between two quotes, if it has none of `excluded`."""
    return f'[^"{excluded}]*(?:""[^"{excluded}]*)*'


def _escaped(text: str) -> str:
    """Returns what matches `text`, both inside brackets and outside."""
    return "".join(rf"\x{ord(letter):02x}" if ord(letter) < 256 else letter for letter in text)
