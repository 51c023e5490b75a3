"""Telling by sizes and names which weights stand for an encoder's ids, where no graph shows it.

That is so in a subclassed model, for an encoder that a dataset applies, and for labels.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from psclient.checkpoints.dynamic_tables import table_with
from psclient.checkpoints.names import LiveItem, Name

_MOST_SPARE_ROWS = 2  # that a table which is sized by its vocabulary has beyond it


class Sizes(NamedTuple):
    """How many ids an encoder has, or how many rows a table has, in the checkpoint and now."""

    before: int
    now: int

    def are_sized_by(self, ids: Sizes) -> bool:
        spare = self.before - ids.before
        return spare == self.now - ids.now and 0 <= spare <= _MOST_SPARE_ROWS


class Readers:
    """The tables that read each of some encoders, as far as there is no doubt.

    Args:
        encoders: Those whose ids may reach `tables`.
        tables: Those that no graph shows to read an encoder.
    """

    def __init__(
        self, encoders: Mapping[LiveItem, Sizes], tables: Mapping[LiveItem, Sizes]
    ) -> None:
        self._encoders, self._tables = encoders, tables
        self.of = {encoder: self._fed_by(encoder) for encoder in encoders}
        self._claimed = {table for found in self.of.values() for table in found}

    def sized_by(self, encoder: LiveItem) -> list[LiveItem]:
        ids = self._encoders[encoder]
        return [table for table, rows in self._tables.items() if rows.are_sized_by(ids)]

    def in_doubt(self, encoder: LiveItem) -> list[LiveItem]:
        """Returns the tables that belong to no encoder, and that may well belong to this one."""
        akin = [table for table in self._roomy(encoder) if _kinship(encoder.name, table.name)[1]]
        return [table for table in (*self.sized_by(encoder), *akin) if table not in self._claimed]

    def _fed_by(self, encoder: LiveItem) -> list[LiveItem]:
        ids, sized = self._encoders[encoder], self.sized_by(encoder)
        rivals = [each for each in self._encoders if each is not encoder]
        if sized:
            rivals = [each for each in rivals if self._encoders[each] == ids]
            if not rivals and (ids.before != ids.now or len(sized) == 1):
                return sized
        scores = {live: _kinship(encoder.name, live.name) for live in sized or self._roomy(encoder)}
        depth, words = best = max(scores.values(), default=(0, 0))
        found = [live for live, score in scores.items() if score == best]
        contested = any(_kinship(each.name, live.name) >= best for each in rivals for live in found)
        return found if not contested and (words or (depth > 1 and len(found) == 1)) else []

    def _roomy(self, encoder: LiveItem) -> list[LiveItem]:
        """Returns the tables that have a row for each of its ids, on both days."""
        ids = self._encoders[encoder]
        return [
            table
            for table, rows in self._tables.items()
            if table_with(table) or (rows.before >= ids.before and rows.now >= ids.now)
        ]


def _kinship(first: Name, second: Name) -> tuple[int, int]:
    """Returns how many steps from the root two names share, and how many words beyond those."""
    steps = [name.path.split("/") for name in (first, second)]
    depth = sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], zip(*steps, strict=False)))
    words = [set(re.findall(r"\[.*?\]|[^\W_]+", "/".join(each[depth:]).lower())) for each in steps]
    return depth, len(words[0] & words[1])
