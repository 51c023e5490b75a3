"""`Saves`: the commands by which a store's tables are written to files.

The client drives a save, a few tens of MB with each command. So a save ends with its client, and no
command takes long.
"""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from psclient.store.files import FileOpener, FileWriter
from psclient.store.memory import Arrays
from psclient.store.served_snapshot import ServedSnapshot
from psclient.store.snapshot import Baseline, Field, Snapshot
from psclient.store.specs import RefusedError
from psclient.store.table import Column

NOT_FINITE = "A value is not finite in the table at position "
"""The start of the refusal to write such a weight."""
SAVE_HAS_ENDED = "That save has ended, or this ps has restarted since it began."

# Steps wait while the old values that snapshots keep are more than both of these.
KEPT_SHARE, LEAST_KEPT_BYTES = 0.15, 32 << 20
_ROOM_SECONDS = 0.01  # between two looks at how much they keep
_DRIVEN_SECONDS = 2.0  # steps do not wait for a save that has had no command for so long


class Reading(NamedTuple):
    """Some of the rows that have been chosen of one of a save's tables.

    Attributes:
        is_last: Whether nothing up to these rows will be read again.
        is_weight: Whether to refuse a value of the variable that is not finite.
    """

    table: int
    start: int
    stop: int
    fields: Sequence[Field]
    is_last: bool = True
    is_weight: bool = False


@dataclass
class _Save:
    """What one save has in a store.

    Attributes:
        driven_at: When its last command ended. It is infinite while one runs.
    """

    snapshots: list[Snapshot] = field(default_factory=list)
    files: dict[str, FileWriter] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    driven_at: float = 0.0


class Saves:
    """The saves that are open in one store. Each method that begins with `_do_` is a command.

    Args:
        column_of: Returns the column of a part's number, or raises.
    """

    def __init__(self, column_of: Callable[[int], Column], opener: FileOpener) -> None:
        self._column_of, self._opener = column_of, opener
        self._open: dict[str, _Save] = {}
        self._next_look = 0.0

    def wait_for_room(self, is_wanted: Callable[[], bool]) -> None:
        """Holds a step back while changes outrun a save, which could double the store's memory."""
        while self._open and time.monotonic() >= self._next_look and is_wanted():
            saves = [*self._open.values()]
            snapshots = [each for save in saves for each in save.snapshots]
            room = max(LEAST_KEPT_BYTES, KEPT_SHARE * max(map(_bytes_of, saves), default=0))
            is_driven = any(time.monotonic() - each.driven_at < _DRIVEN_SECONDS for each in saves)
            if not is_driven or sum(each.kept_bytes for each in snapshots) <= room:
                self._next_look = time.monotonic() + _ROOM_SECONDS
                return
            time.sleep(_ROOM_SECONDS)

    @contextlib.contextmanager
    def using(self, save: str) -> Iterator[_Save]:
        """Keeps a save open within the block, or raises if it has ended."""
        opened = self._open.get(save, _Save())
        with opened.lock:
            if self._open.get(save) is not opened:
                raise RefusedError(SAVE_HAS_ENDED)
            opened.driven_at = math.inf
            try:
                yield opened
            finally:
                opened.driven_at = time.monotonic()

    def _do_freeze(
        self,
        *,
        save: str,
        tables: Sequence[Sequence[int]],
        anchors: bool = False,
        firsts: Sequence[int] = (),
    ) -> Arrays:
        """Takes a snapshot of each list of columns, and returns what those are.

        Given the number of each one's first row, they are `ServedSnapshot`s.
        """
        if save in self._open:
            raise RefusedError("That save has begun already.")
        opened = self._open[save] = _Save(driven_at=time.monotonic())
        with opened.lock:
            for position, numbers in enumerate(tables):
                columns = [*map(self._column_of, numbers)]
                opened.snapshots.append(
                    ServedSnapshot(columns, firsts[position])
                    if firsts
                    else Snapshot(columns, anchors=anchors)
                )
        return [_as_text([[s.baseline, s.counters, s.clock] for s in opened.snapshots])]

    def _do_select(self, *, save: str, tables: Sequence[Sequence[Any]]) -> Arrays:
        """Chooses the rows of some tables: all, or those that have changed since a baseline.

        For each it returns a count, which is -1 if the changes cannot be told; the ids that have
        been removed; and the end of its history, as far as that may differ from the baseline's.
        """
        found: list[np.ndarray] = []
        with self.using(save) as opened:
            for position, since, new in tables:
                snapshot, earlier = opened.snapshots[position], since and Baseline(*since)
                removed = snapshot.changes_since(earlier, new) if earlier else np.zeros(0)
                count = -1 if removed is None else snapshot.select(earlier)
                steps = 0
                if earlier and (clock := snapshot.clock):
                    steps = min(clock.now - earlier.now + clock.window + 1, len(snapshot.history))
                history = snapshot.history[len(snapshot.history) - steps :]
                found += np.array(count), np.zeros(0) if removed is None else removed, history
        return found

    def _do_take(
        self, *, save: str, readings: Sequence[Any], file: str = "", checksum: int | None = None
    ) -> Arrays:
        """Returns the fields of some rows, or appends them to a file and returns their checksums.

        Args:
            checksum: If given, each checksum goes on from the one before, and the first from this.
        """
        found: list[Any] = []
        with self.using(save) as opened:
            for each in (Reading(*fields) for fields in readings):
                rows, snapshot = range(each.start, each.stop), opened.snapshots[each.table]
                arrays = snapshot.read(rows, each.fields, is_last=each.is_last)
                for name, array in zip(each.fields, arrays, strict=True):
                    if each.is_weight and name == 0 and not _is_finite(array):
                        raise RefusedError(f"{NOT_FINITE}{each.table}")
                    before = 0 if checksum is None else found[-1] if found else checksum
                    found.append(self._file(opened, file).append(array, before) if file else array)
        return [np.array(found, np.int64)] if file else found

    def _do_append(self, data: np.ndarray, *, save: str, file: str, checksum: int) -> Arrays:
        """Appends what is not the store's own to a file, and returns the extended checksum."""
        with self.using(save) as opened:
            return [np.array([self._file(opened, file).append(data, checksum)], np.int64)]

    def _do_close_file(self, *, save: str, file: str) -> None:
        with self.using(save) as opened:
            opened.files.pop(file).close()

    def _do_end_saves(self, *, saves: Sequence[str] | None = None) -> None:
        """Frees all that some saves have, or that any has. A file that is open stays unfinished."""
        for name in [*self._open] if saves is None else saves:
            if opened := self._open.get(name):
                with opened.lock:
                    self._open.pop(name, None)
                    for snapshot in opened.snapshots:
                        snapshot.close()
                    while opened.files:
                        with contextlib.suppress(OSError):
                            opened.files.popitem()[1].close()

    def _file(self, opened: _Save, address: str) -> FileWriter:
        if address not in opened.files:
            opened.files[address] = FileWriter(self._opener, address)
        return opened.files[address]


def _bytes_of(save: _Save) -> int:
    return sum(each.bytes for each in save.snapshots)


def _is_finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())


def _as_text(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)
