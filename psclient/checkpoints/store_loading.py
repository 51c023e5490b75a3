"""`StoreLoads`: loading saved tables straight into the stores, each part with its slots at once."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from psclient.checkpoints import storage
from psclient.checkpoints.bundle_writer import Holder
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.tables import EVERYTHING, SavedTable
from psclient.checkpoints.transfers import Job, in_batches, run_by_device
from psclient.store.loads import Target
from psclient.store.pieces import Piece, as_numbers
from psclient.variables.stored import dynamic
from psclient.variables.stored.dynamic import DynamicTable, DynamicVariable
from psclient.variables.stored.variable import StoredVariable
from psclient.variables.stored.whole_view import without_fresh_flags

_NO_ENTRIES = np.zeros(0, np.int64)

Translate = Callable[[np.ndarray], np.ndarray]
"""Turns saved entries, or ids that are removed, into the live table's. A mark of 0 skips a row."""


@dataclass
class _Columns:
    """The variables of one live table that take the columns of one saved table, by position."""

    saved: SavedTable
    variables: dict[int, StoredVariable] = field(default_factory=dict)

    @property
    def first(self) -> StoredVariable:
        return self.variables[min(self.variables)]

    @property
    def admits(self) -> bool:
        """Whether the ids of a dynamic table are loaded with them."""
        return any(getattr(each, "role", "") == dynamic.ROWS for each in self.variables.values())


class _Load(NamedTuple):
    table: SavedTable
    piece: Piece
    target: Target
    translate: Translate | None

    @property
    def bytes(self) -> int:
        return sum(size for column in self.piece.columns for *_, size in column.extents)


class StoreLoads:
    """The stored variables that are to be loaded from one checkpoint. `run` loads them."""

    def __init__(self, saved: SavedCheckpoint) -> None:
        self._saved = saved
        self._groups: dict[tuple[SavedTable, int], _Columns] = {}
        self._new_ids: dict[DynamicTable, np.ndarray] = {}
        self._wholes: list[tuple[DynamicVariable, str]] = []

    def add(self, variable: StoredVariable, key: str) -> bool:
        """Adds a fixed variable, unless only TensorFlow can read its tensor."""
        if table := self._saved.table_of(key):
            self._add(table, key, variable, (variable.slot_of or variable.spec).number)
        return bool(table)

    def add_dynamic(
        self, variable: DynamicVariable, item: SavedItem, saved_ids: np.ndarray | None
    ) -> None:
        """Adds a variable of a dynamic table.

        Args:
            saved_ids: The saved id of each id, if those come from a vocabulary that has changed.
        """
        assert item.key
        if variable.role == dynamic.STATE or not item.table:  # TensorFlow's own saver writes all
            self._wholes.append((variable, item.key))
        elif variable.role != dynamic.ENTRIES:
            table = self._saved.table_of(item.key, item.table.entries)
            assert table
            self._add(table, item.key, variable, variable.table.spec.number)
        if item.table and saved_ids is not None:
            self._new_ids[variable.table] = _inverse(saved_ids)

    def run(self) -> None:
        groups = sorted(self._groups.values(), key=lambda group: not group.admits)
        by_holder = collections.defaultdict[Holder, list[_Load]](list)
        for group in groups:
            if group.admits:
                group.first.table.clear()
            for holder, load in self._loads_of(group):
                by_holder[holder].append(load)
        run_by_device(job for each in by_holder.items() for job in self._jobs(*each))
        order = dynamic.WRITING_ORDER
        for variable, key in sorted(self._wholes, key=lambda pair: order.index(pair[0].role)):
            whole = self._saved.read_whole(key).astype(variable.spec.dtype)
            variable.table.whole_view.write(variable, whole)

    def _add(self, table: SavedTable, key: str, variable: StoredVariable, owner: int) -> None:
        group = self._groups.setdefault((table, owner), _Columns(table))
        group.variables[table.keys.index(key)] = variable

    def _loads_of(self, group: _Columns) -> Iterator[tuple[Holder, _Load]]:
        first, table, translate = group.first, group.saved, None
        if first.table:
            new_ids = self._new_ids.get(first.table)
            is_old = table.keys[0] not in self._saved.tables
            if is_old or new_ids is not None or table.most_rows > first.table.capacity:
                translate = _translation(table, first.table, new_ids, is_slots=not group.admits)
        spans = itertools.pairwise(itertools.accumulate(first.spec.sizes, initial=0))
        for position, (task, span) in enumerate(zip(first.spec.tasks, spans, strict=True)):
            numbers = [each.spec.number + position for each in group.variables.values()]
            target = Target(numbers[0], *span, [*group.variables], numbers, group.admits)
            for piece in table.pieces(EVERYTHING if translate else range(*span)):
                if piece.columns:
                    yield Holder(first.stores, task), _Load(table, piece, target, translate)
                elif group.admits:
                    removal = target._replace(positions=[], numbers=[])
                    yield Holder(first.stores, task), _Load(table, piece, removal, translate)

    def _jobs(self, holder: Holder, loads: list[_Load]) -> Iterator[Job]:
        is_direct = self._saved.route.holder_at(holder.device) == holder
        for by_itself, run in itertools.groupby(loads, lambda e: is_direct and not e.translate):
            if by_itself:
                for batch in in_batches(run, lambda load: load.bytes):
                    yield holder.device, functools.partial(_load, holder, batch, _NO_ENTRIES)
            else:
                for load in run:
                    yield holder.device, functools.partial(_pass_on, holder, load, is_direct)


def _load(holder: Holder, batch: Sequence[_Load], entries: np.ndarray) -> None:
    """Has a store read some pieces."""
    places: dict[tuple[SavedTable, int], int] = {}  # of each history that goes with them
    loads = []
    for table, piece, target, _ in batch:
        at = [places.setdefault((table, hop.history), len(places)) for hop in piece.hops]
        hops = [hop._replace(history=n) for hop, n in zip(piece.hops, at, strict=True)]
        loads.append([piece._replace(hops=hops), target])
    holder.ask("load", entries, *(table.histories[n] for table, n in places), loads=loads)


def _pass_on(holder: Holder, load: _Load, is_direct: bool) -> None:
    """Reads the index of a piece here, and its values too unless the store can."""
    table, piece, target, translate = load
    with storage.reader() as files:
        index = as_numbers(piece.read_index(files))
        index = translate(index) if translate else index
        if is_direct and piece.entries:
            return _load(holder, [load], index)
        arrays = [index, *piece.read_columns(target.positions, table.histories, files)]
    forms = [(each.dtype.name, each.shape) for each in arrays]
    holder.ask("put", *arrays, forms=forms, target=target)


def _translation(
    saved: SavedTable, table: DynamicTable, new_ids: np.ndarray | None, *, is_slots: bool
) -> Translate:
    """Returns how entries become the table's. Of more than its capacity, it keeps the newest."""

    def renamed(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if new_ids is None:
            return ids, np.ones(len(ids), bool)
        known = (ids >= 0) & (ids < len(new_ids))
        found = np.where(known, new_ids[ids * known], -1)
        return found, found >= 0

    kept = None
    if saved.most_rows > table.capacity and not is_slots:
        entries, is_left = saved.final_entries()
        entries = entries[is_left & renamed(entries[:, 0])[1]]
        kept = np.sort(entries[np.argsort(entries[:, 1])[-table.capacity :], 0])

    def translate(index: np.ndarray) -> np.ndarray:
        ids = index if index.ndim == 1 else index[:, 0]
        now, is_wanted = renamed(ids)
        if kept is not None:
            is_wanted &= kept.searchsorted(ids, "right") > kept.searchsorted(ids)
        if index.ndim == 1:
            return now[is_wanted]
        entries, is_fresh = without_fresh_flags(index)
        return np.stack([now, entries[:, 1] * (is_wanted & ~(is_fresh & is_slots))], 1)

    return translate


def _inverse(saved_ids: np.ndarray) -> np.ndarray:
    """Returns the present id of each saved one, or -1."""
    ids = np.full(max(saved_ids.max(initial=0), 0) + 1, -1)
    ids[saved_ids[saved_ids >= 0]] = np.flatnonzero(saved_ids >= 0)
    return ids
