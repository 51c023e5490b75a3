"""Reads the counts of the dynamic tables on the ps tasks, without ever waiting long for one."""

from __future__ import annotations

import time
import weakref
from collections import Counter
from dataclasses import dataclass

from psclient.membership.membership import Membership
from psclient.observe.background_read import BackgroundRead
from psclient.store.table import Counts
from psclient.variables.registry import variable_registry
from psclient.variables.stored.dynamic import DynamicTable, counts_by_part, total_of

_WAIT_SECONDS = 2.0
_QUICK_SECONDS = 0.25  # counts that took longer to read are kept for a while
_REST_FACTOR = 20
_CHECK_SECONDS = 30.0


@dataclass(frozen=True)
class TableStatus:
    """The state of one `DynamicEmbedding`, as an entry of `Status.tables`.

    Attributes:
        rows: How many ids have a row now.
        capacity: The most ids that it holds.
        admissions: How many times an id has been given a row.
        evictions: How many rows have made way for other ids before they expired.
    """

    rows: int
    capacity: int
    admissions: int
    evictions: int


class TableCounter:
    """Counts the rows of one client's dynamic tables. If a ps is slow, it gives the last counts."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._counts: weakref.WeakKeyDictionary[DynamicTable, Counts] = weakref.WeakKeyDictionary()
        self._reading = BackgroundRead("table-counts", membership, _WAIT_SECONDS)
        self._next_read = self._next_check = 0.0  # by `time.monotonic()`

    def status(self) -> dict[str, TableStatus]:
        """Returns each table's status by name, and warns of any table that is too small."""
        strategy, found, names = self._membership.strategy, {}, Counter[str]()
        tables = variable_registry().dynamic_tables(strategy)
        if tables and time.monotonic() >= self._next_read:
            self._reading.run(lambda: self._read(tables))
        for table in tables:
            counts = self._counts.get(table, Counts(0, 0, 0, 0, 0, 0))
            table.warn_if_too_small(counts)
            names[table.name] += 1
            name = table.name + (f" ({names[table.name]})" if names[table.name] > 1 else "")
            found[name] = TableStatus(
                counts.admitted, table.capacity, counts.admissions, counts.evictions
            )
        return found

    def warn_now_and_then(self) -> None:
        """Warns of any table that is too small. It is cheap enough to call after each step."""
        if time.monotonic() >= self._next_check and self.status():
            self._next_check = time.monotonic() + _CHECK_SECONDS

    def _read(self, tables: list[DynamicTable]) -> None:
        began, is_first = time.monotonic(), not self._counts
        self._counts.update(zip(tables, map(total_of, counts_by_part(tables)), strict=True))
        # Counting may scan a table, which must not take much of a ps's time.
        if (seconds := time.monotonic() - began) > _QUICK_SECONDS and not is_first:
            self._next_read = began + min(_REST_FACTOR * seconds, 60)
