"""`Table`: one part of a stored variable, with that part of each of its slots."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psclient.store import records, specs
from psclient.store.memory import Block, Mutex, address_of
from psclient.store.specs import Kind, RefusedError

_LEAST_CELLS = 1024
_LEAST_LISTED = 1024
_LISTED_SHARE = 16
_SWEPT_ROWS = 16  # in each step, unless the history would then be longer than this:
_PERIODS = 256, 1 << 16


class Admission(NamedTuple):
    """When an id of a dynamic table gets a row, and when it loses that."""

    admit_after: int
    expire_after: int


class Counts(NamedTuple):
    """The counts of a dynamic table, or of one part.

    Attributes:
        held: The rows that it has not freed.
        in_use: Those of them that have not expired.
        admitted: Those of these that no longer await admission.
    """

    held: int
    in_use: int
    admitted: int
    step: int
    admissions: int
    evictions: int


class _Array(NamedTuple):
    """The memory of a variable or of one slot. `fill` is a row as it starts."""

    block: Block
    fill: np.ndarray


class Column:
    """A variable or one of its slots, within its table."""

    def __init__(self, table: Table, array: _Array, *, is_slot: bool) -> None:
        self.table, self.is_slot = table, is_slot
        self.made_in = int(table.state["era"])
        self.block, self.fill = array
        self.values = self.block.array
        self.row_bytes = self.fill.nbytes


class Table:
    """Some rows, in a column for the variable and one for each slot. Any thread may use it.

    A fixed table finds a row by its number, and a dynamic one by its id. A dense variable is a
    fixed table that is always read whole. The rows in use of a dynamic table have an order, which
    stays as it is until a step or `edit` changes them.

    Args:
        rows: How many rows there is room for.

    Attributes:
        state: A `records.TABLE`, which the kernels find at `address`.
        blocks: The memory whose addresses are in the state.
        token: A number that no other table has, and that changes when it is cleared.
    """

    def __init__(self, name: str, rows: int, admission: Admission | None = None) -> None:
        self.name, self.rows, self.is_dynamic = name, rows, bool(admission)
        self._arrays: list[_Array] = []  # columns would make a cycle, and be freed late
        self._record = Block([1], records.TABLE)
        self.blocks: dict[str, Block] = {}
        self.token = secrets.randbits(62)
        self._dropped: list[tuple[weakref.ref[Column], Block]] = []  # whose addresses may be in use
        self._in_use: tuple[Any, np.ndarray] | None = None
        self.state, self.address = self._record.array[0], self._record.address
        self.lock = Mutex(self.address)
        self._set(rows=rows, taken=rows, random=secrets.randbits(62))
        if admission:
            listed = max(_LEAST_LISTED, rows // _LISTED_SHARE)
            cells = rows * 5 // 3 + 2
            self._set(is_dynamic=1, oldest_size=listed, index_most=cells, **admission._asdict())
            self._set(place_mask=(1 << rows.bit_length()) - 1)
            self.attach(
                entries=Block([rows, 2], np.int64),
                index=Block([cells], np.uint32),
                oldest=Block([listed], np.int64),
                bins=Block([listed], np.int32),
            )
            self.clear()

    def add_column(self, fill: np.ndarray, samples: np.ndarray | None = None) -> Column:
        """Adds the variable itself, or else a slot. A dynamic variable needs `samples`."""
        array = _Array(Block([self.rows, len(fill)], fill.dtype, grows=self.is_dynamic), fill)
        with self.lock:
            if fill.view(np.uint8).any():
                array.block.array[: self.state["taken"]] = fill
            if not (is_slot := bool(self._arrays)):
                name = fill.dtype.name
                encoding = specs.FLOAT_TYPES.index(name) if name in specs.FLOAT_TYPES else -1
                if self.is_dynamic:
                    self.attach(samples=Block([specs.SAMPLE_ROWS, len(fill)], fill.dtype))
                    self.blocks["samples"].array[...] = samples
                self._set(width=len(fill), values=array.block.address, encoding=encoding)
            self._arrays.append(array)
            self._list_slots()
            return Column(self, array, is_slot=is_slot)

    def drop_slot(self, column: Column) -> None:
        """Frees a slot. The rows first finish what its optimizer had begun."""
        with self.lock:
            if self.state["rule"] and column.block.address in self.state["slots"]:
                self._settle(None)
                self._set(rule=0, anchor=0)
            self._arrays = [each for each in self._arrays if each.block is not column.block]
            self._list_slots()
            self._dropped = [  # a request that is running has the column, and may set a rule
                (held, block)
                for held, block in [*self._dropped, (weakref.ref(column), column.block)]
                if held() or block.address in self.state["slots"]
            ]
            column.block.clear()

    def keep_history(self) -> None:
        """Makes room for what rows need in order to catch up."""
        with self.lock:
            if "history" not in self.blocks:
                wanted = 1 << (self.rows // _SWEPT_ROWS).bit_length()
                self._set(period=(period := min(max(wanted, _PERIODS[0]), _PERIODS[1])))
                self.attach(
                    stamps=Block([self.rows], np.uint32), history=Block([period, 3], np.float64)
                )

    def keep_changes(self) -> None:
        """Makes room for the record of what changes. The caller has the lock."""
        if "changed" not in self.blocks:
            size = self.is_dynamic * max(_LEAST_LISTED, self.rows // 2)
            self.attach(changed=Block([self.rows], np.uint32), removed=Block([size], np.int64))
            self._set(removed_size=size)

    def block_at(self, address: int) -> Block:
        """Returns the memory of one of its columns."""
        blocks = [each.block for each in self._arrays] + [block for _, block in self._dropped]
        return next(block for block in blocks if block.address == address)

    # Reading and writing.

    def get(self, column: Column, rows: range | np.ndarray, out: Any) -> np.ndarray:
        """Copies rows into `out(count)`, and returns that. An id that has no row gives `fill`.

        `rows` is a range among the rows in use, or an array of numbers or ids.
        """
        with self.lock:
            places, known = self._places(rows)
            found = out(len(places) if known is None else len(known))
            if known is None:
                found[...] = column.values[as_index(places)]
            else:
                found[known], found[~known] = column.values[places], column.fill
        return found

    def set(
        self, rows: range | np.ndarray, rows_of: Mapping[Column, Any], *, add: bool = False
    ) -> None:
        """Replaces rows of some columns, or adds to them. An id that has no row is passed over."""
        with self.lock:
            places, known = self._places(rows)
            self.touch(places)
            for column, values in rows_of.items():
                values = values if known is None else values[known]
                if add:
                    np.add.at(column.values, places, values)
                else:
                    column.values[as_index(places)] = values

    def put(
        self, ids: np.ndarray, columns: Sequence[Column], vectors: np.ndarray, expected: int
    ) -> None:
        """Writes the rows of some columns, and has each other slot of those rows start again.

        A dynamic table admits the ids at once. `expected` is how many it will have in the end.
        """
        with self.lock:
            if self.is_dynamic:
                places = self._admit(self._as_ids(ids), expected)
            else:
                places, _ = self._places(ids)
                self.touch(places)
            written = [column.block for column in columns]
            for block, fill in self._arrays:
                _as_rows(block.array)[places] = _as_rows(
                    vectors.astype(fill.dtype, copy=False) if block in written else fill[None]
                )

    def change(self, column: Column, kind: Kind, first: np.ndarray, second: Any = None) -> None:
        """Changes every row of a fixed table, at one moment. The operands are vectors."""
        values = column.values.reshape(-1)
        with self.lock, np.errstate(all="ignore"):
            self._settle(None)
            self.touch(None)
            if kind is Kind.SWAP:
                is_same = (values == first) | ((values != values) & (first != first))
                np.copyto(values, second, where=is_same)
            elif kind is Kind.ADD:
                values += first
            else:
                values *= first
                join = {Kind.SCALE: np.add, Kind.MAXIMUM: np.maximum, Kind.MINIMUM: np.minimum}
                join[kind](values, second, out=values)

    # What only a dynamic table has.

    def entries(self, rows: range, *, held: bool = False) -> np.ndarray:
        """Returns the id and the mark of some rows, among those in use or else those `held`."""
        with self.lock:
            entries = self.blocks["entries"].array[: self.state["taken"]]
            places = np.flatnonzero(entries[:, 1]) if held else self._places_in_use()
            return np.array(entries[as_index(places[rows.start : rows.stop])])

    def edit(self, ids: np.ndarray, marks: np.ndarray) -> None:
        """Gives ids their marks, and new ones a row as it starts. A mark of 0 removes an id."""
        from psclient.store.kernels import index

        ids, marks = (np.ascontiguousarray(each, np.int64) for each in (ids, marks))
        if (
            len(ids) != len(marks)
            or (marks.view(np.uint64) >> specs.STEP_SHIFT > specs.NEVER).any()
        ):
            raise RefusedError(f"An id of {self.name} has no mark, or one that cannot be right.")
        with self.lock:
            if (step := marks.max(initial=0) >> specs.STEP_SHIFT) > self.state["step"]:
                self._set(step=step, used_now=0)
            self._forget_quota()
            if len(ids) and not index.edit(
                self.address, address_of(ids), address_of(marks), len(ids), 0
            ):
                raise RefusedError(f"{self.name} has no room on this ps for so many ids.")

    def make_way(self, ids: np.ndarray, quota: int) -> None:
        """Evicts the oldest of its other rows, until some ids would fit within `quota`."""
        with self.lock:
            self._make_way(self._as_ids(ids), quota)

    def count_known(self, ids: np.ndarray) -> int:
        """Returns how many of some ids are in use."""
        with self.lock:
            places = self._find(ids)
            marks = self.blocks["entries"].array[places[places >= 0], 1]
            return int((marks >= self.least_mark()).sum())

    def clear(self) -> None:
        """Removes every id, and gives the memory back."""
        with self.lock:
            if self.state["snapshot_count"]:
                self.touch(range(self.state["taken"]))
            self.token = secrets.randbits(62)
            for block in [self.blocks["entries"], self.blocks["index"]]:
                block.clear()
            for array in self._arrays:
                array.block.clear()
            self._set(index_size=min(_LEAST_CELLS, self.state["index_most"]))
            self._set(taken=0, live=0, free=0, used_now=0, step=0, admissions=0, evictions=0)
            self._set(oldest_at=0, oldest_end=0, oldest_step=0, cursor=0)
            self._forget_quota()

    def set_counters(self, step: int, admissions: int, evictions: int) -> None:
        """Sets the counters. The step never goes back before that of an id which it holds."""
        with self.lock:
            marks = self.blocks["entries"].array[: self.state["taken"], 1]
            step = max(step, marks.max(initial=0) >> specs.STEP_SHIFT)
            used_now = np.count_nonzero(marks >= max(1, step << specs.STEP_SHIFT))
            self._set(step=step, used_now=used_now, admissions=admissions, evictions=evictions)
            self._forget_quota()

    def counts(self) -> Counts:
        """Returns its counts. It takes no lock, so that steps need not wait for a scan."""
        state = self.state
        in_use = admitted = state["live"]
        if state["admit_after"] > 1 or state["expire_after"] < specs.NEVER:
            marks = self.blocks["entries"].array[: state["taken"], 1]
            is_used = marks >= self.least_mark()
            in_use, admitted = is_used.sum(), (is_used & (marks & specs.ADMITTED > 0)).sum()
        return Counts(state["live"], in_use, admitted, *state[["step", "admissions", "evictions"]])

    def is_fresh(self, column: Column) -> bool:
        """Returns whether every row in use is still the column's `fill`."""
        with self.lock:
            places, _ = self._places(range(self.rows))
            runs = np.array_split(
                np.asarray(places), 1 + len(places) * column.row_bytes // (1 << 22)
            )
            return all((column.values[run] == column.fill).all() for run in runs)

    # The caller of these has the lock.

    def touch(self, places: range | np.ndarray | None) -> None:
        """Must precede a change of some rows, or of all. See `kernels/changes.py`."""
        if self.state["snapshot_count"]:
            from psclient.store.kernels import changes

            count, listed = _for_kernel(places)
            changes.touch_rows(self.address, address_of(listed), count)
        elif changed := self.blocks.get("changed"):
            changed.array[slice(None) if places is None else as_index(places)] = self.state["era"]

    def attach(self, **blocks: Block) -> None:
        """Puts the addresses of some blocks in the state, and keeps them alive."""
        self._set(**{name: block.address for name, block in blocks.items()})
        self.blocks.update(blocks)

    def least_mark(self) -> int:
        """Returns the lowest mark of a row that has not expired."""
        oldest = int(self.state["step"]) + 1 - int(self.state["expire_after"])
        return max(1, oldest << specs.STEP_SHIFT)

    def _places(self, rows: range | np.ndarray) -> tuple[Any, np.ndarray | None]:
        """Returns the places of some rows, which have caught up, and which ids have a row."""
        places: Any = rows
        known = None
        if isinstance(rows, range):
            every = self._places_in_use() if self.is_dynamic else range(self.rows)
            places = every[rows.start : rows.stop]
        elif self.is_dynamic:
            places = self._find(rows)
            places = places[known := places >= 0]
        elif len(rows) and not 0 <= rows.min() <= rows.max() < self.rows:
            raise RefusedError(f"A row is not among the {self.rows:,} of this part of {self.name}.")
        self._settle(places)
        return places, known

    def _find(self, ids: np.ndarray) -> np.ndarray:
        """Returns the place of each id, or -1."""
        from psclient.store.kernels import index

        ids, places = self._as_ids(ids), np.empty(len(ids), np.int64)
        index.edit(self.address, address_of(ids), 0, len(ids), address_of(places))
        return places

    def _make_way(self, ids: np.ndarray, quota: int) -> None:
        from psclient.store.kernels import index

        places = np.empty(len(ids), np.int64)
        index.make_way(self.address, address_of(ids), len(ids), quota, address_of(places))
        self._settle(places[places >= 0])  # as an increment needs of each row that has changed
        self._forget_quota()

    def _admit(self, ids: np.ndarray, expected: int) -> np.ndarray:
        """Returns a place for each id, whose row must then be written. It counts as caught up."""
        from psclient.store.kernels import index

        if len(ids) > self.rows:
            raise RefusedError(f"{self.name} has no room on this ps for so many ids.")
        if self.state["live"] + len(ids) > self.rows:
            self._make_way(ids, self.rows)
        places = np.empty(len(ids), np.int64)
        index.place_ids(self.address, address_of(ids), len(ids), expected, address_of(places))
        if self.state["rule"]:
            self.blocks["stamps"].array[places] = self.state["now"] & 0xFFFFFFFF
        self._forget_quota()
        return places

    def _as_ids(self, ids: np.ndarray) -> np.ndarray:
        if not self.is_dynamic:
            raise RefusedError(f"{self.name} is not a dynamic table.")
        return np.ascontiguousarray(ids, np.int64)

    def _places_in_use(self) -> np.ndarray | range:
        state = self.state
        if state["live"] == state["taken"] and state["expire_after"] >= specs.NEVER:
            return range(state["taken"])
        if not self._in_use or self._in_use[0] != (state["version"], state["step"]):
            marks = self.blocks["entries"].array[: state["taken"], 1]
            places = np.flatnonzero(marks >= self.least_mark()).astype(np.int32)
            self._in_use = (state["version"], state["step"]), places
        return self._in_use[1]

    def _settle(self, places: Any) -> None:
        """Has some rows catch up, or all of them."""
        if self.state["rule"] and self.state["settled"] != self.state["now"]:
            from psclient.store.kernels import rules

            count, places = _for_kernel(places)
            scratch = np.empty(self.state["width"])
            like = np.dtype(specs.working_dtype(self._arrays[0].fill.dtype.name)).type(0)
            rules.settle(self.address, address_of(places), count, address_of(scratch), like)

    def _forget_quota(self) -> None:
        version = self.state["version"] + 1
        self._set(version=version, quota_version=version, quota=self.rows)

    def _list_slots(self) -> None:
        slots = [(c.block.address, c.fill.nbytes, address_of(c.fill)) for c in self._arrays[1:]]
        listed = Block([len(slots)], records.COLUMN)
        listed.array[:] = slots or 0
        self.attach(columns=listed)
        self._set(column_count=len(slots))

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            self.state[name] = value


def _for_kernel(places: range | np.ndarray | None) -> tuple[int, np.ndarray]:
    """Returns a count of places, which is -1 for all, and those places as a kernel reads them."""
    if isinstance(places, range):
        places = np.arange(places.start, places.stop)
    listed = np.ascontiguousarray(() if places is None else places, np.int64)
    return -1 if places is None else len(listed), listed


def _as_rows(matrix: np.ndarray) -> np.ndarray:
    """Returns a vector with an element for each row, which NumPy scatters several times as fast."""
    return matrix.view(f"V{matrix.shape[1] * matrix.itemsize}")[:, 0]


def as_index(places: Any) -> Any:
    """Returns a range or an array of places as an index of an array."""
    return slice(places.start, places.stop) if isinstance(places, range) else places
