"""The grammar of a CSV file's rows, for the header and for rows that are not in standard form.

It is applied to bytes that were decoded as Latin-1, so that it works for any 8-bit encoding.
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
    """One row: the number of its last line, its text, and its fields with any quotes."""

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

    @functools.cached_property
    def standard_separator(self) -> str:
        """The separator in standard form, which is one letter."""
        return self.separator if len(self._latin) == 1 and self.separator != SPACES else ","

    @property
    def quotes_reliably(self) -> bool:
        """Whether such files are written with quoting, so that a first quote must be closed.

        Files with tabs or bars are often written with none. There a quoted field may span lines
        only if it has no separator, so that two stray quotes never swallow the rows between them.
        """
        return self.separator in (",", ";", SPACES)

    @functools.cached_property
    def empty_row(self) -> re.Pattern[str]:
        """Matches a row that is skipped. Positions count batches without these, so it must stay."""
        return re.compile(rf'(?:[\t\n\f\r ,;|"]|{_escaped(self._latin)})*')

    @property
    def standard_line(self) -> str:
        """Matches a line that is a whole row, and whose quotes pyarrow reads as `rows` does."""
        if self.separator != self.standard_separator:
            return r'^[^",]*\z'
        separator = _escaped(self.separator)
        field = rf'(?:"{_quoted_text()}"| *(?:[^" {separator}][^{separator}]*)?)'
        return rf"^{field}(?:{separator}{field})*\n\z"

    def standard(self, lines: bytes) -> bytes:
        """Gives the standard separator to lines that match `standard_line`."""
        return (
            lines
            if self.separator == self.standard_separator
            else lines.replace(self.separator.encode(), b",")
        )

    def rows(self, text: str, start: int = 0) -> Iterator[Row]:
        """Yields each row from `start` on that has its line end. It stops at an open quote."""
        line = 0
        while (end := text.find("\n", start)) >= 0:
            if '"' in (row := text[start:end]):
                fields, end = [], start - 1
                while end < start or text[end] != "\n":
                    if not (token := self._token.match(text, end + 1)) or MORE_TEXT in token[0]:
                        return
                    end = token.end() - 1
                    fields.append(token[0].removesuffix("\n" if text[end] == "\n" else self._latin))
                row = text[start:end]
            elif self.separator == SPACES:
                fields = [*filter(None, row.split(" "))]
            else:
                fields = row.split(self._latin)
            line, start = line + 1 + row.count("\n"), end + 1
            yield Row(line, row, fields)

    @functools.cached_property
    def _latin(self) -> str:
        return self.separator.encode().decode("latin-1")

    @functools.cached_property
    def _token(self) -> re.Pattern[str]:
        """Matches a field with what ends it, or a quoted field that is open at `MORE_TEXT`."""
        spaced = self.separator == SPACES
        end = r"(?: *\n| +)" if spaced else rf"(?:{_escaped(self._latin)}|\n)"
        quoted = across = _quoted_text("" if self.quotes_reliably else _escaped(self._latin[0]))
        if not self.quotes_reliably:
            quoted = "(?:" + _quoted_text(r"\n") + f"|{across})"
        bare = rf"{' *' * spaced}[^\n]*?{end}"
        return re.compile(f' *"{quoted}" *{end}| *"{across}{MORE_TEXT}|{bare}')


def is_quoted(field: str) -> bool:
    """Returns whether a field is in quotes, but for any spaces around them."""
    field = field.strip(" ")
    return (
        len(field) > 1 and field[0] == field[-1] == '"' and '"' not in field[1:-1].replace('""', "")
    )


def unquoted(field: str) -> str:
    """Returns a field's value, without the spaces and any quotes around it."""
    field = field.strip(" \t")
    return field[1:-1].replace('""', '"') if is_quoted(field) else field


def decoded(text: str) -> str:
    """Reads as UTF-8 the bytes that were decoded as Latin-1."""
    return text.encode("latin-1").decode(errors="replace")


def _quoted_text(excluded: str = "") -> str:
    """Returns what matches the text between two quotes, if it has none of `excluded`."""
    return f'[^"{excluded}]*(?:""[^"{excluded}]*)*'


def _escaped(text: str) -> str:
    """Returns what matches `text`, both inside brackets and outside."""
    return "".join(rf"\x{ord(letter):02x}" for letter in text)
