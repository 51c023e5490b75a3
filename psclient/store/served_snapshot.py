"""`ServedSnapshot`: a snapshot of what a table's lookups give, for a model that does not train."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from psclient.store import specs
from psclient.store.pieces import as_numbers
from psclient.store.snapshot import CHANGED, ENTRIES, STAMPS, Baseline, Field, Snapshot
from psclient.store.table import Column

IDS = "ids"
"""The field that has each row's id, or its number in the whole of a fixed table, as an int64."""

_FTRL_SHRINKAGE = specs.OWN + 3


class ServedSnapshot(Snapshot):
    """A snapshot whose rows have all caught up, and which has no id that awaits admission.

    A served model has no clock and no marks. So a row counts as changed if it has moved with no
    gradient, and as removed if it has expired.

    Args:
        first: The number of the first row in the whole of a fixed table.
    """

    def __init__(self, columns: Sequence[Column], first: int) -> None:
        super().__init__(columns, anchors=False)
        self._first = first

    def changes_since(self, earlier: Baseline, new: Sequence[int]) -> np.ndarray | None:
        removed, least = self._removed_since(earlier), self.baseline.least_mark
        if removed is None or least <= earlier.least_mark:
            return removed

        def has_expired(run: range) -> np.ndarray:
            marks = self._copy(ENTRIES, run)[:, 1]
            return _is_served(marks, earlier.least_mark) & (marks < least)

        places = self._scan(has_expired)
        with self._table.lock:
            return np.concatenate([removed, self._copy(ENTRIES, places)[:, 0]])

    def select(self, earlier: Baseline | None) -> int:
        count = super().select(earlier)
        self._since, self._catches_up = 0, True
        return count

    def read(self, rows: range, fields: Sequence[Field], *, is_last: bool) -> list[np.ndarray]:
        places, is_dynamic = self._places[rows.start : rows.stop], self._table.is_dynamic
        held = [ENTRIES if f == IDS else f for f in fields if f != IDS or is_dynamic]
        arrays = super().read(rows, held, is_last=is_last)
        if IDS in fields:
            at = fields.index(IDS)
            ids = arrays.pop(at)[:, 0] if is_dynamic else as_numbers(places)
            arrays.insert(at, ids.astype(np.int64) + self._first * (not is_dynamic))
        return arrays

    def _is_wanted(self, run: range, earlier: Baseline | None) -> np.ndarray:
        wanted = np.ones(len(run), bool)
        if earlier:
            wanted = (self._copy(CHANGED, run)[:, 0] >= earlier.era) | self._has_moved(run, earlier)
        if self._table.is_dynamic:
            least = self.baseline.least_mark
            if earlier and least < earlier.least_mark:  # the table's step has been set back
                wanted |= self._copy(ENTRIES, run)[:, 1] < earlier.least_mark
            at = np.flatnonzero(wanted)
            marks = self._copy(ENTRIES, at + run.start if earlier else run)[:, 1]
            wanted[at] = _is_served(marks, least)
        return wanted

    def _has_moved(self, run: range, earlier: Baseline) -> Any:
        """Returns which rows may catch up to another value now than at `earlier`."""
        clock = self.clock
        if not clock or not (steps := clock.now - earlier.now):
            return False
        has_decayed = self.history[-1, 0] != self.history[max(0, len(self.history) - 1 - steps), 0]
        is_ftrl = clock.rule == specs.FTRL  # whose weights follow from their slots and the rate
        is_rescaled = clock.numbers[_FTRL_SHRINKAGE] or self.baseline.rate != earlier.rate
        if has_decayed or (is_ftrl and is_rescaled):
            return True
        if not is_ftrl and clock.rule not in specs.MOMENTUM_RULES:
            return False
        moved = clock.ages_of(self._copy(STAMPS, run)[:, 0]) <= min(steps + clock.window, 0xFFFF)
        if not is_ftrl:
            at, velocity = np.flatnonzero(moved), clock.slots[clock.rule in specs.RMS_RULES]
            moved[at] = self._copy(velocity, at + run.start).any(1)
        return moved


def _is_served(marks: np.ndarray, least_mark: int) -> np.ndarray:
    return (marks & specs.ADMITTED > 0) & (marks >= least_mark)
