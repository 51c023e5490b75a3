"""`WholeView`, which shows a dynamic table as arrays with a row for each unit of its capacity.

Keras needs those for `get_weights`, `set_weights` and its own files. They pass through the client.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from psclient.store import specs
from psclient.variables.entries import in_ranges

FRESH = specs.ADMITTED | 1 << 20
"""In a mark of format 2, this says that the row's slots are still those of its former id."""


class WholeView:
    """The place of each id in the whole variables of one table, which it keeps while it stays.

    Keras assigns one variable at a time, and may give the rows before the entries that say whose
    they are. So what is assigned to a place that no id has is kept until the entries come.
    """

    def __init__(self, table: Any) -> None:
        self._table = table
        self.forget()

    def forget(self) -> None:
        """Drops the places, and what has been assigned."""
        self._ids = self._places = np.zeros(0, np.int64)  # in the order of the ids
        self._fresh = np.zeros(0, np.int64)  # the places whose slots must not be taken
        # For each variable that has been assigned since the entries were, its rows that had no id.
        self._assigned: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._step = -1  # the table's, at the last assignment

    def read(self, variable: Any) -> list[np.ndarray]:
        """Returns a list that has the whole value of one of the table's variables."""
        whole = np.full(variable.spec.shape, variable.fill)
        if variable.role == "state":
            whole[0] = self._table.state()
            return [whole]
        entries, places = self._placed_entries()
        if variable.role == "entries":
            whole[places] = entries
            return [whole]
        for position, own in self._shares(entries[:, 0], variable.spec.row_bytes):
            (found,) = self._table.ask(position, "get", entries[own, 0], of=variable)
            whole[places[own]] = found.view(whole.dtype).reshape(len(own), *whole.shape[1:])
        return [whole]

    def write(self, variable: Any, whole: np.ndarray) -> list[np.ndarray]:
        if self._table.counts().step != self._step:  # it has trained since
            self._fresh, self._assigned = self._fresh[:0], {}
        if variable.role == "state":
            self._table.set_state(whole)
        elif variable.role == "entries":
            self._replace_entries(whole)
        else:
            entries, places = self._placed_entries()
            differs = (whole != variable.fill).reshape(len(whole), -1).any(1)
            differs[places] = False
            self._assigned[variable.spec.number] = np.flatnonzero(differs), whole[differs]
            self._write_rows(variable, entries[:, 0], places, whole)
        self._step = self._table.counts().step
        return []

    def _replace_entries(self, whole: np.ndarray) -> None:
        """Gives each place its id. A slot that has not been assigned stays with its id."""
        table, places = self._table, np.flatnonzero(whole[:, 1])
        entries, is_fresh = without_fresh_flags(whole[places])
        if len(np.unique(entries[:, 0])) < len(entries) or (entries[:, 1] < 0).any():
            raise ValueError(f"Those entries for {table.name} have an id twice, or a wrong mark.")
        slots = [slot for slot in table.of_role("slot") if slot.spec.number in self._assigned]
        staying = [(each, self.read(each)[0]) for each in (*table.of_role("rows"), *slots)]
        old, _ = self._placed_entries()
        gone = old[~np.isin(old[:, 0], entries[:, 0])] * [1, 0]
        for changes in gone, entries:
            for position, own in self._shares(changes[:, 0], 16):
                table.ask(position, "edit", changes[own])
        self._remember(entries[:, 0], places)
        self._fresh, assigned, self._assigned = places[is_fresh], self._assigned, {}
        for variable, values in staying:
            if spare := assigned.get(variable.spec.number):
                values[spare[0]] = spare[1]
            self._write_rows(variable, entries[:, 0], places, values)

    def _write_rows(self, variable: Any, ids: np.ndarray, places: np.ndarray, whole: Any) -> None:
        for position, own in self._shares(ids, variable.spec.row_bytes):
            rows = whole[places[own]]
            if variable.role == "slot":
                rows[np.isin(places[own], self._fresh)] = variable.fill
            self._table.ask(position, "set", rows, ids[own], of=variable)

    def _placed_entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the entries that the table holds now, and the place of each."""
        table, pieces = self._table, [np.zeros(0, np.uint8)]
        for position, counts in enumerate(table.counts_by_part()):
            for run in in_ranges(range(counts.held), 16):
                pieces += table.ask(position, "entries", start=run.start, stop=run.stop, held=True)
        entries = np.concatenate(pieces).view(np.int64).reshape(-1, 2)[: table.capacity]
        places = np.full(len(entries), -1)
        if len(self._ids):
            at = self._ids.searchsorted(entries[:, 0]).clip(max=len(self._ids) - 1)
            places = np.where(self._ids[at] == entries[:, 0], self._places[at], -1)
        is_free = np.ones(len(entries), bool)
        is_free[places[(places >= 0) & (places < len(entries))]] = False
        places[places < 0] = np.flatnonzero(is_free)[: np.count_nonzero(places < 0)]
        self._remember(entries[:, 0], places)
        return entries, places

    def _remember(self, ids: np.ndarray, places: np.ndarray) -> None:
        order = np.argsort(ids)
        self._ids, self._places = ids[order], places[order]

    def _shares(self, ids: np.ndarray, row_bytes: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the position of a part, and which of `ids` one message takes there."""
        positions = self._table.positions_of(ids)
        for position in np.unique(positions).tolist():
            for own in in_ranges(np.flatnonzero(positions == position), row_bytes):
                yield position, own


def without_fresh_flags(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns saved entries as the store has them, and which of them were `FRESH`."""
    is_fresh = entries[:, 1] & FRESH == FRESH
    return entries - np.outer(is_fresh, [0, FRESH - specs.ADMITTED]), is_fresh
