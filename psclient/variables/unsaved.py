"""The earlier values of what is on the ps tasks and in no checkpoint, for a recovery.

Libraries make such state unasked, as Keras does its step counters, and users leave out a frozen
model or an optimizer. It goes back with the checkpoint, or else the recovery is refused.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.cluster.spec import Task
from psclient.kinds import ConcreteFunction, Trackable, Variable
from psclient.tfcompat.checkpoints import is_mutable_table
from psclient.tfcompat.variables import handle_of, serial_number
from psclient.variables import earlier_values
from psclient.variables.earlier_values import FRESH, NOTHING, Copy, EarlierValue, Initial
from psclient.variables.entries import Entry, Part, TablePart, VariablePart
from psclient.variables.registry import variable_registry
from psclient.variables.stored import dynamic

MOST_BYTES = 64 << 20
"""How much the client copies at one save, and how much of what has been made since."""

MOST_MOMENTS = 1000
"""How many checkpoints a recovery can go back to with all else. Only damage takes it past one."""

# More snapshots than the first of these are kept only while they hold no more than the second.
_LEAST_SNAPSHOTS, _SPARE_BYTES = 3, 16 << 20


class Snapshot:
    """The unsaved state at one moment. A part that is not in it was made or found later.

    Attributes:
        values: The value of each part, or `None` if the client has no copy.
        constants: The plain tensors that each table keeps, which no checkpoint holds.
        serial_number: Higher than that of each handle that existed then.
    """

    def __init__(self) -> None:
        self.serial_number = serial_number()
        self.values: weakref.WeakKeyDictionary[Part, EarlierValue | None]
        self.values = weakref.WeakKeyDictionary()
        self.constants: weakref.WeakKeyDictionary[Part, list[np.ndarray]]
        self.constants = weakref.WeakKeyDictionary()

    @property
    def bytes(self) -> int:
        return sum(value.bytes for value in self.values.values() if value)


class Rollback(NamedTuple):
    """What a recovery gives back besides the checkpoints, and the names of what it cannot."""

    values: dict[Part, EarlierValue]
    constants: dict[Part, list[np.ndarray]]
    lost: list[str]


class _Group(NamedTuple):
    """Parts that go back together or not at all: a variable, or a dynamic table with its slots."""

    names: dict[Part, str]
    by_id: bool = False  # whether a restore of some of them moves the rows


class UnsavedState:
    """One client's snapshots, and the initial values of what it has made since the oldest.

    Args:
        check_ps: Raises if a ps has failed. Any other part that cannot be read is a leftover of an
            earlier cluster.
    """

    def __init__(self, check_ps: Callable[[], object]) -> None:
        self._check_ps = check_ps
        self._lock = threading.RLock()  # never held while a server is asked
        self._kept: list[Snapshot] = []
        self._initial = Snapshot()
        # What no trace has been able to change yet, with a sample of it if it has no copy.
        self._untraced: weakref.WeakKeyDictionary[Part, bytes | None] = weakref.WeakKeyDictionary()

    def prepare(self) -> None:
        """Must precede `take`. It searches the heap the first time, so it is not for a pause."""
        if not self._kept:  # later tables are found when a trace uses them
            variable_registry().discover()

    def take(self, saved: Collection[Part]) -> Snapshot:
        """Copies what fits of all but the `saved` parts, the smallest first. No step may run."""
        snapshot, groups = Snapshot(), _groups()
        for group in groups:
            snapshot.values.update(dict.fromkeys(group.names))
        todo = [[part for part in group.names if part not in saved] for group in groups]
        self._copy(snapshot, todo, MOST_BYTES)
        self._copy_constants(snapshot, snapshot.values)
        with self._lock:
            for part, value in list(snapshot.values.items()) if self._kept else ():
                if isinstance(value, Copy) and value.equals(old := self._kept[-1].values.get(part)):
                    snapshot.values[part] = old  # so that a frozen model is in memory once
        return snapshot

    def keep(self, snapshot: Snapshot, needed: Collection[Snapshot | None]) -> None:
        """Makes a snapshot the newest, and forgets the old ones that are not `needed`."""
        with self._lock:
            kept, spare = [*self._kept, snapshot], _SPARE_BYTES // max(1, snapshot.bytes)
            first = len(kept) - min(max(_LEAST_SNAPSHOTS, spare), MOST_MOMENTS)
            self._kept = [each for n, each in enumerate(kept) if n >= first or each in needed]
            for part in [each for each in self._initial.values if each in self._kept[0].values]:
                del self._initial.values[part]
                self._untraced.pop(part, None)

    def renew(self, saved: Collection[Part], only: Collection[Part] | None = None) -> None:
        """Puts the present values of all unsaved parts, or of `only` some, in each snapshot."""
        if not self._kept:
            return
        now = Snapshot()
        groups = [[part for part in group.names if part not in saved] for group in _groups()]
        self._copy(
            now, [g for g in groups if only is None or any(p in only for p in g)], MOST_BYTES
        )
        with self._lock:
            for snapshot in self._kept:
                snapshot.values.update(now.values)

    def clear(self) -> None:
        with self._lock:
            self._kept, self._initial = [], Snapshot()
            self._untraced.clear()

    def note_creation(self, entry: Entry) -> None:
        """Keeps the initial value of a variable that has just been made."""
        if self._kept and (parts := [part for part in entry.parts if part.task.job == "ps"]):
            initial = earlier_values.initial_values(entry)
            with self._lock:
                self._initial.values.update({part: initial.get(part) for part in parts})
                self._untraced.update(dict.fromkeys(parts))
            if tf.executing_eagerly():  # otherwise it gets its value after the trace
                self._note_values(parts, traced=False)

    def note_trace(self, concrete: ConcreteFunction) -> None:
        """Keeps the values that new variables and tables have before a trace can change them.

        These may have been assigned since they were made, as pretrained weights are.
        """
        if not self._kept:
            return
        handles = set(_handle_ids().values())
        captured = [each for each in concrete.graph.external_captures if each.dtype == tf.resource]
        if any(id(each) not in handles and "/job:ps/" in each.device for each in captured):
            variable_registry().discover()
        with self._lock:
            known = self._kept[-1].values if self._kept else {}
            new = [part for group in _groups() for part in group.names if part not in known]
            parts = [p for p in new if p in self._untraced or p not in self._initial.values]
        self._note_values(parts, traced=True)

    def reinitialize(self, variables: Iterable[Variable]) -> None:
        """Gives variables their initial values, where those are known."""
        for entry in variable_registry().entries_of(variables):
            initial = earlier_values.initial_values(entry)
            for part in entry.parts:
                if value := initial.get(part) or self._initial.values.get(part):
                    value.give_to(part)

    def plan(
        self, snapshot: Snapshot | None, emptied: Collection[Task], saved: Collection[Part]
    ) -> Rollback:
        """Returns how all but the `saved` parts go back to a snapshot, or else to the oldest kept.

        What is on a task that was not `emptied` keeps its value if it cannot go back.
        """
        with self._lock:
            then = snapshot if snapshot in self._kept else next(iter(self._kept), None)
            then, initial = then or Snapshot(), self._initial if then else Snapshot()
            constants = {**initial.constants}
            for each in self._kept:
                constants.update(each.constants)
            rollback = Rollback({}, constants, [])
            for group in _groups():
                values = {p: _value_in(then, initial, p) for p in group.names if p not in saved}
                moves = group.by_id and len(values) < len(group.names)
                lacking = [part for part, value in values.items() if not _serves(value, moves)]
                if not lacking:
                    rollback.values.update(values)  # type: ignore[arg-type]
                elif moves or any(part.task in emptied for part in values):
                    rollback.lost.extend({group.names[part]: None for part in lacking})
            return rollback

    def _note_values(self, parts: Sequence[Part], *, traced: bool) -> None:
        """Makes the present values of some parts their initial ones."""
        now = Snapshot()
        samples: dict[Part, bytes | None] = {}
        with self._lock:
            before = {part: self._initial.values.get(part) for part in parts}
            room = MOST_BYTES - self._initial.bytes + sum(v.bytes for v in before.values() if v)
        try:
            for part, value in before.items():
                if isinstance(value, Initial) and isinstance(part, VariablePart):
                    samples[part] = earlier_values.sample_of(part) if part.has_value() else None
            unchanged = [p for p in samples if self._untraced.get(p) in (None, samples[p])]
            now.values.update({part: before[part] for part in unchanged})
            self._copy(now, [[part] for part in parts if part not in now.values], room)
            self._copy_constants(now, parts)
        except tf.errors.OpError:
            return  # a ps has failed, which the next step reports
        with self._lock:
            for part, value in list(now.values.items()):
                if value is not NOTHING or traced:
                    self._initial.values[part] = value
                if traced:
                    self._untraced.pop(part, None)
                else:
                    self._untraced[part] = samples.get(part)
            self._initial.constants.update(now.constants)

    def _copy(self, into: Snapshot, groups: list[list[Part]], room: int) -> None:
        """Copies whole groups, the smallest first, while there is room."""
        sizes = [sum(self._read(earlier_values.size_of, part, 0) for part in g) for g in groups]
        for size, group in sorted(zip(sizes, groups, strict=True), key=lambda pair: pair[0]):
            fits = size <= room
            room -= size if fits else 0
            for part in group:
                into.values[part] = self._value_of(part, fits=fits)

    def _value_of(self, part: Part, *, fits: bool) -> EarlierValue | None:
        """Returns a part's value. A variable is asked whether it has one only if a read fails."""
        copy = functools.partial(earlier_values.value_now, fits=fits)
        if fits and isinstance(part, VariablePart) and (_alive := part.owner) is not None:
            with contextlib.suppress(tf.errors.OpError):
                return copy(part)
        has_value = self._read(earlier_values.has_value, part, False)
        return self._read(copy, part, None) if has_value else NOTHING

    def _copy_constants(self, into: Snapshot, parts: Iterable[Part]) -> None:
        for part in [each for each in parts if isinstance(each, TablePart)]:
            if found := self._read(lambda p: [each.numpy() for each in p.constants], part, None):
                into.constants[part] = found

    def _read(self, reader: Callable[[Any], Any], part: Part, otherwise: Any) -> Any:
        """Returns `reader(part)`, unless the part has been dropped or is a leftover."""
        owner = part.owner  # which keeps it alive meanwhile
        try:
            return otherwise if owner is None else reader(part)
        except tf.errors.OpError:
            self._check_ps()
            return otherwise


def _value_in(then: Snapshot, initial: Snapshot, part: Part) -> EarlierValue | None:
    if part in then.values:
        return then.values[part]
    if part in initial.values:
        return initial.values[part]
    if not isinstance(part, TablePart):
        return None
    is_new = serial_number(handle_of(part.owner)) > then.serial_number
    return NOTHING if is_new or not is_mutable_table(part.owner) else None  # it starts as made


def _serves(value: EarlierValue | None, rows_move: bool) -> bool:
    """Returns whether a value is right, which one for each row is not where the rows move."""
    return value is FRESH if rows_move else value is not None


def _groups() -> list[_Group]:
    """Returns every part on the ps tasks. Of those that share a handle, it gives one."""
    groups = []
    for table in variable_registry().dynamic_tables():
        own = [variable for role in dynamic.WRITING_ORDER for variable in table.of_role(role)]
        groups.append(_Group(_names(map(variable_registry().entry_of, own)), by_id=True))
    entries = sorted(variable_registry().entries(), key=lambda entry: -len(entry.parts))
    groups += [_Group(_names([entry])) for entry in entries]
    unclaimed = _handle_ids()
    groups += [_Group({part: part.name}) for part in unclaimed]
    handles: set[int] = set()
    for group in groups:
        for part in list(group.names):
            if (handle := unclaimed.get(part)) is None or handle in handles:
                del group.names[part]
            else:
                handles.add(handle)
    return [group for group in groups if group.names]


def _handle_ids() -> dict[Part, int]:
    """Returns the id of the handle of each part on the ps tasks that the program still has."""
    on_ps = variable_registry().parts_on()
    return {part: part.identity for part in on_ps if (_alive := part.owner) is not None}


def _names(entries: Iterable[Entry]) -> dict[Part, str]:
    return {part: entry.name for entry in entries for part in entry.parts}


def parts_in(things: Iterable[Trackable]) -> set[Part]:
    """Returns the parts of some variables and tables, and every part that shares a handle."""
    registry, things = variable_registry(), list(things)
    parts = [part for entry in registry.entries_of(things) for part in entry.parts]
    parts += map(registry.part_of, filter(is_mutable_table, things))
    handles = {part.identity for part in parts}
    return {part for part, handle in _handle_ids().items() if handle in handles}
