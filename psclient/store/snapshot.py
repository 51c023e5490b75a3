"""`Snapshot`: one table as it was at one moment, which can be read while steps change the table."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psclient.store import records, specs
from psclient.store.clocks import Clock
from psclient.store.memory import Block
from psclient.store.pieces import as_numbers
from psclient.store.specs import RefusedError
from psclient.store.table import Column, as_index

ENTRIES, NUMBERS, AGES = "entries", "numbers", "ages"
"""With the position of each column, these are the *fields* that can be read."""

STAMPS, CHANGED = "stamps", "changed"
_SCANNED_ROWS = 1 << 20  # at a time, under the table's lock

Field = int | str


class Baseline(NamedTuple):
    """A moment of one table, from which a later snapshot can tell what has changed."""

    token: int
    era: int
    removals: int
    now: int
    least_mark: int
    rate: float


class Snapshot:
    """Some columns of one table, the variable's first, at the moment when this is made.

    Making it copies no row. `select` chooses the rows, and `read` must then go through them in
    order. Until `close`, a row that has yet to be read is copied before it changes.

    Args:
        anchors: Whether it is for a full checkpoint, whose moment the rows must pass through.

    Attributes:
        counters: The rows held, the step, the admissions and the evictions of a dynamic table.
        clock: That of the rule by which its rows catch up, if they do.
        history: The clock's.
    """

    def __init__(self, columns: Sequence[Column], *, anchors: bool) -> None:
        self._table = table = columns[0].table
        if columns[0].is_slot and len(columns) > 1 or any(c.table is not table for c in columns):
            raise RefusedError("A snapshot is of one variable and its slots.")
        self._columns = [*columns]
        self._record = Block([1], records.SNAPSHOT)
        self._state = self._record.array[0]
        self._places: range | np.ndarray = range(0)
        self._since, self._catches_up, self._is_open = 0, True, True
        self.clock: Clock | None = None
        self.history = np.zeros((0, 3))
        with table.lock:
            table.keep_changes()
            state = table.state
            state["era"] += 1
            era, removals, now = state[["era", "removals", "now"]].tolist()
            rate = float(state["numbers"][specs.RATE])
            self.baseline = Baseline(table.token, era, removals, now, table.least_mark(), rate)
            self.counters = state[["live", "step", "admissions", "evictions"]].tolist()
            blocks = self._list_blocks()
            self._anchor = self._read_anchor(anchors)
            self._make_room(blocks)
            self._register(is_open=True)

    @property
    def bytes(self) -> int:
        """How much it would keep if every row changed."""
        return int(self._state["taken"] * self._state["row_bytes"])

    @property
    def kept_bytes(self) -> int:
        state = self._state
        return int((state["used"] - state["free_count"]) * state["row_bytes"]) * self._is_open

    def changes_since(self, earlier: Baseline, new: Sequence[int]) -> np.ndarray | None:
        """Returns the ids that have been removed, or `None` if the changes cannot be told.

        Args:
            new: The positions of the columns whose earlier values the caller takes to be `fill`.
        """
        lacks_slots = self.clock and max(self.clock.slots, default=0) >= len(self._columns)
        is_new = all(self._columns[position].made_in >= earlier.era for position in new)
        if lacks_slots or not is_new or (self.clock and self._columns[0].is_slot):
            return None
        return self._removed_since(earlier)

    def select(self, earlier: Baseline | None) -> int:
        """Chooses the rows in use, or those that have changed since `earlier`, and counts them."""
        self._since, self._catches_up = earlier.era if earlier else 0, not earlier
        self._places = everything = range(self._state["taken"])
        if earlier or self._table.is_dynamic:
            found = self._scan(lambda run: self._is_wanted(run, earlier))
            self._places = found if len(found) < len(everything) else everything
        return len(self._places)

    def read(self, rows: range, fields: Sequence[Field], *, is_last: bool) -> list[np.ndarray]:
        """Returns some of the chosen rows. Those of a whole table have caught up.

        Args:
            is_last: Whether neither these rows nor any before them will be read again.
        """
        places, clock = self._places[rows.start : rows.stop], self.clock
        wanted = {*fields} - {NUMBERS, AGES}
        if clock:
            wanted |= {STAMPS, *((self._variable, *clock.slots) if self._catches_up else ())}
        with self._table.lock:
            if not self._is_open or (len(places) and places[0] < self._state["cursor"]):
                raise RefusedError(f"Those rows of {self._table.name} are no longer kept.")
            found = {field: self._copy(field, places) for field in wanted}
            if is_last and len(places):
                self._pass(places)
        if NUMBERS in fields:
            found[NUMBERS] = as_numbers(places).astype(np.uint32)
        if clock:
            found[AGES] = clock.ages_of(found[STAMPS][:, 0])
            if self._catches_up:
                self._catch_up(found)
        elif AGES in fields:
            found[AGES] = np.zeros(len(places), np.uint16)
        if is_last and rows.stop >= len(self._places):
            self.close()
        return [found[field] for field in fields]

    def close(self) -> None:
        """Stops keeping rows, and frees those that it has."""
        with self._table.lock:
            if not self._is_open:
                return
            self._is_open = False
            self._register(is_open=False)
        self._places = range(0)
        for block in self._kept, self._kept_at, self._free:
            block.clear()

    def _removed_since(self, earlier: Baseline) -> np.ndarray | None:
        with self._table.lock:
            ring, count = self._table.blocks["removed"].array, self._table.state["removals"]
            if earlier.token != self.baseline.token or count - earlier.removals > len(ring):
                return None
            return ring[np.arange(earlier.removals, self.baseline.removals) % max(1, len(ring))]

    def _scan(self, test: Callable[[range], np.ndarray]) -> np.ndarray:
        """Returns the places that pass a test, which is called under the table's lock."""
        found, everything = [np.zeros(0, np.uint32)], range(self._state["taken"])
        for first in everything[::_SCANNED_ROWS]:
            with self._table.lock:
                passed = test(everything[first : first + _SCANNED_ROWS])
            found.append(np.flatnonzero(passed).astype(np.uint32) + np.uint32(first))
        return np.concatenate(found)

    def _catch_up(self, found: dict[Field, np.ndarray]) -> None:
        assert self.clock
        columns = [found[position] for position in (self._variable, *self.clock.slots)]
        ages, slots = found[AGES], range(1, len(columns))
        if self._anchor:
            anchor, history = self._anchor
            before = anchor.ages_of(found[STAMPS][:, 0])
            anchor._replace(slots=slots).catch_up(history, columns, before)
            ages = np.minimum(ages, min(self.clock.now - anchor.now, 0xFFFF))
        self.clock._replace(slots=slots).catch_up(self.history, columns, ages)

    # The caller of these has the table's lock.

    def _is_wanted(self, run: range, earlier: Baseline | None) -> np.ndarray:
        wanted = np.ones(len(run), bool)
        if earlier:
            wanted = self._copy(CHANGED, run)[:, 0] >= earlier.era
        if self._table.is_dynamic and wanted.any():
            wanted &= self._copy(ENTRIES, run)[:, 1] >= self.baseline.least_mark
        return wanted

    def _list_blocks(self) -> dict[Field, Block]:
        """Returns the memory of each field, and of whatever else the rows need to catch up."""
        table, state = self._table, self._table.state
        listed = [column.block for column in self._columns]
        others = [CHANGED, *[ENTRIES] * table.is_dynamic]
        if state["rule"]:
            count = specs.SLOT_COUNTS[int(state["rule"])]
            needed = [*map(table.block_at, [state["values"], *state["slots"][:count]])]
            listed += [block for block in needed if block not in listed]
            self._variable, *slots = map(listed.index, needed)
            self.clock, self.history = _clock_of(state, table.blocks["history"].array, slots)
            others.append(STAMPS)
        return {**dict(enumerate(listed)), **{name: table.blocks[name] for name in others}}

    def _read_anchor(self, replace: bool) -> tuple[Clock, np.ndarray] | None:
        """Returns the moment that its rows pass through, or else makes its own the table's."""
        table, size = self._table, records.TABLE.itemsize
        if self.clock and replace:
            block = self.clock.as_table(self.history)
            anchor = block.array[:size].view(records.TABLE)[0]
            for name in "values", "slots", "stamps", "width", "encoding":
                anchor[name] = table.state[name]
            anchor["followed_at"] = self.clock.earliest
            table.attach(anchor=block)
        elif self.clock and table.state["anchor"]:
            raw = table.blocks["anchor"].array
            ring = raw[size:].view(np.float64).reshape(-1, 3)
            return _clock_of(raw[:size].view(records.TABLE)[0], ring, self.clock.slots)
        return None

    def _make_room(self, blocks: dict[Field, Block]) -> None:
        table, taken = self._table, int(self._table.state["taken"])
        self._arrays = {
            field: block.array if block.array.ndim > 1 else block.array[:, None]
            for field, block in blocks.items()
        }
        sizes = [array.shape[1] * array.itemsize for array in self._arrays.values()]
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self._spans = dict(zip(blocks, itertools.starmap(slice, bounds), strict=True))
        self._kept = Block([taken, sum(sizes)], np.uint8, is_dense=False)
        self._kept_at = Block([taken], np.uint32, is_dense=False)
        self._free = Block([taken], np.uint32, is_dense=False)
        self._listed = Block([len(blocks)], records.COLUMN)
        self._listed.array["address"] = [block.address for block in blocks.values()]
        self._listed.array["row_bytes"] = sizes
        fields = {"era": table.state["era"], "taken": taken, "row_bytes": sum(sizes)}
        fields |= {"columns": self._listed.address, "column_count": len(blocks)}
        fields |= {"kept": self._kept.address, "kept_at": self._kept_at.address}
        for name, value in {**fields, "free": self._free.address}.items():
            self._state[name] = value

    def _register(self, *, is_open: bool) -> None:
        table, own = self._table, self._record.address
        listed = table.blocks["snapshots"].array.tolist() if "snapshots" in table.blocks else []
        listed = [each for each in listed if each != own] + [own] * is_open
        block = Block([len(listed)], np.int64)
        block.array[:] = listed
        table.attach(snapshots=block)
        table.state["snapshot_count"] = len(listed)

    def _copy(self, field: Field, places: Any) -> np.ndarray:
        """Returns one field of some rows, as it was."""
        array, index = self._arrays[field], as_index(places)
        found = array[index].copy() if isinstance(index, slice) else array.take(index, 0)
        if self._state["used"]:
            at = self._kept_at.array[index]
            hits = np.flatnonzero(at)
            found.view(np.uint8)[hits] = self._kept.array[at[hits] - 1, self._spans[field]]
        return found

    def _pass(self, places: Any) -> None:
        """Frees the records of some rows, and keeps none from now on up to the last of them."""
        state = self._state
        if state["used"]:
            at = self._kept_at.array[state["cursor"] : int(places[-1]) + 1]
            done = at[at > 0] - 1
            self._free.array[state["free_count"] :][: len(done)] = done
            state["free_count"] += len(done)
        state["cursor"], state["since"] = int(places[-1]) + 1, self._since


def _clock_of(state: Any, ring: np.ndarray, slots: Sequence[int]) -> tuple[Clock, np.ndarray]:
    """Returns the clock of a `records.TABLE`, and a copy of its history."""
    rule, now, followed_at, window = state[["rule", "now", "followed_at", "window"]].tolist()
    earliest = max(followed_at, now - len(ring) + 1)
    history = ring.take(np.arange(earliest, now + 1), 0, mode="wrap")
    return Clock(rule, state["numbers"].tolist(), now, earliest, window, slots), history
