"""`Store`: the variables that one client process keeps on one ps."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psclient.store import specs
from psclient.store.files import FILE_ERROR, FileOpener, bytes_of
from psclient.store.frames import Frame, Purpose
from psclient.store.loads import Loads
from psclient.store.memory import Arrays, aligned
from psclient.store.rounds import Pace, Rounds
from psclient.store.row_edits import RowEdits
from psclient.store.saves import Saves
from psclient.store.specs import RefusedError, UnreachableError
from psclient.store.staleness import StalenessMeter
from psclient.store.table import Admission, Column, Table

_MOST_REQUESTS = 256  # that are kept, since a step sends the same few again and again
_IDLE_PUSHES = 10  # for each writer. One that has missed so many does not count as a worker.
_MOST_ROWS = 1 << 32  # of one part
_MOST_DYNAMIC_ROWS = 2**31 - 1

Errand = Callable[..., Arrays]
"""Takes a store and the options of a command."""


def run_no_errand(store: Store, **options: Any) -> Arrays:
    raise RefusedError("This store runs no errands.")


class Writer:
    """The right of one worker's session to use a store. A request holds `lock` while it runs."""

    def __init__(self) -> None:
        self.is_open = True
        self.pulled_at: int | None = None  # the store's count of pushes at its last pull
        self.active_at = -math.inf  # and at its last request, if that was since a pace was set
        self.lock = threading.Lock()
        self.on_close: Callable[[], object] = lambda: None


class Store:
    """The tables of one owner, by the number of each of their columns. Any thread may use it.

    A step uses `run`. All else is a *command* of `ask`, which is a method whose name begins with
    `_do_`, here or in `Saves`, `Loads` or `RowEdits`. It takes JSON values and raw arrays, and
    returns arrays.

    Args:
        most_bytes: A fixed table of more bytes is refused, since it could never be filled.
        opener: How to open the files of checkpoints.
        errand: Carries out the command `errand`, which is work for another layer of this process.
    """

    def __init__(self, most_bytes: int, opener: FileOpener, errand: Errand = run_no_errand) -> None:
        self._most_bytes, self._errand = most_bytes, errand
        self._columns: dict[int, Column] = {}
        self._requests: dict[tuple[Purpose, bytes], Any] = {}
        self._writers: dict[str, Writer] = {}
        self._lock = threading.RLock()  # for changes of those three
        self._rounds = Rounds(self._count_workers)
        self._staleness = StalenessMeter()
        self._saves = Saves(self._column, opener)
        loads = Loads(self._column, self._rounds.note_set, opener)
        edits = RowEdits(self._column, self._rounds.note_set, self._saves.using)
        self._others = self._saves, loads, edits

    def run(self, frame: Frame, writer: Writer) -> Frame | None:
        """Carries out a pull or a push, and returns the reply to a pull."""
        if not (request := self._requests.get((frame.purpose, frame.text))):
            from psclient.store.requests import Request

            with self._lock:
                request = Request(frame.text, frame.purpose is Purpose.PULL, self._column)
                if len(self._requests) >= _MOST_REQUESTS:
                    del self._requests[next(iter(self._requests))]
                self._requests[frame.purpose, frame.text] = request
        self._saves.wait_for_room(lambda: writer.is_open)
        writer.active_at = self._staleness.pushes
        if frame.purpose is Purpose.PULL:
            writer.pulled_at = self._staleness.pushes
        elif request.groups:
            has_pace = bool(self._rounds.pace_of(request.groups[0]))
            self._staleness.note_push(writer.pulled_at, has_pace)
            writer.pulled_at = None
        return request.run(frame, self._rounds)

    def ask(self, text: bytes, arrays: Arrays) -> Arrays:
        """Carries out the command that `text` names, with the options that it has."""
        name, options = json.loads(text)
        found = (getattr(each, f"_do_{name}", None) for each in (self, *self._others))
        if not (command := next(filter(None, found), None)):
            raise RefusedError(f"A store has no command {name!r}.")
        try:
            return command(*map(bytes_of, arrays), **options) or []
        except UnreachableError:
            raise
        except OSError as error:
            raise RefusedError(f"{FILE_ERROR}{error}") from None

    def writer(self, name: str) -> Writer:
        """Returns a writer that has been opened, and not closed since."""
        if writer := self._writers.get(name):
            return writer
        raise UnreachableError("This ps no longer admits that worker.")

    def close(self) -> None:
        """Closes every writer, and frees every table."""
        for name in [*self._writers]:
            self._do_close_writer(name=name)
        self.ask(command("end_saves"), ())
        self._do_drop(numbers=[*self._columns])

    def _column(self, number: int) -> Column:
        if column := self._columns.get(number):
            return column
        raise UnreachableError("This ps has lost a variable, or never had it.")

    def _count_workers(self) -> int:
        """Returns how many workers have run a step lately. Some may have no shard to read."""
        writers = [*self._writers.values()]
        since = self._staleness.pushes - _IDLE_PUSHES * len(writers)
        return max(1, sum(writer.active_at >= since for writer in writers))

    def _dynamic(self, number: int) -> Table:
        if not (table := self._column(number).table).is_dynamic:
            raise RefusedError(f"{table.name} is not a dynamic table.")
        return table

    def _do_errand(self, **options: Any) -> Arrays:
        return self._errand(self, **options)

    # Writers.

    def _do_open_writer(self, *, name: str) -> None:
        self._writers.setdefault(name, Writer())

    def _do_close_writer(self, *, name: str) -> None:
        """Returns once the writer's request has ended. It makes none after that."""
        if writer := self._writers.get(name):
            writer.is_open = False
            with writer.lock:
                self._writers.pop(name, None)
            writer.on_close()

    # Rounds.

    def _do_set_pace(self, *, numbers: Sequence[int], pace: Sequence[Any] | None = None) -> Arrays:
        """Does what `end_round` does, and then gives the parts a `Pace`, or none."""
        updated = self._do_end_round(numbers=numbers)
        self._rounds.set_pace([*map(self._column, numbers)], Pace(*pace) if pace else None)
        for writer in [*self._writers.values()]:
            writer.active_at = -math.inf
        return updated

    def _do_drop_paces(self) -> None:
        """Ends every round and pace, which a `fit` that could not reach this store has left."""
        with self._lock:
            self._do_set_pace(numbers=[*self._columns])

    def _do_end_round(self, *, numbers: Sequence[int]) -> Arrays:
        """Applies the gradients that are held for some parts, and returns which had any."""
        return [np.array([n for n in numbers if self._rounds.end(self._column(n))], np.int64)]

    def _do_staleness(self) -> Arrays:
        return [np.array(self._staleness.read(), np.float64)]

    def _do_expect_snapshots(self) -> None:
        """Loads the kernel that steps will need, which they would otherwise have to wait for."""
        if self._requests:
            from psclient.store.kernels import changes

            changes.touch_rows(0, 0, 0)

    # Columns.

    def _do_create(
        self,
        fill: np.ndarray,
        samples: np.ndarray | None = None,
        *,
        number: int,
        name: str,
        dtype: str,
        rows: int,
        width: int,
        beside: int | None = None,
        admission: Sequence[int] | None = None,
    ) -> None:
        """Makes a part in which each value is `fill`, or a slot of the part `beside`."""
        kind, rule = specs.DTYPES[dtype], Admission(*admission) if admission else None
        _check_counts(_MOST_DYNAMIC_ROWS if rule else _MOST_ROWS, rows, width)
        table = None if beside is None else self._column(beside).table
        is_dynamic = table.is_dynamic if table else bool(rule)
        size = (specs.SAMPLE_ROWS if is_dynamic else max(1, rows)) * max(1, width) * kind.itemsize
        if size > self._most_bytes:
            raise RefusedError(
                f"A part of {name} has {size:,} bytes, and this machine has {self._most_bytes:,}. "
                "Start more ps tasks."
            )
        if rule:
            _check_counts(specs.NEVER, *rule)
            if (
                rule.admit_after > specs.MOST_SIGHTINGS
                or dtype not in specs.FLOAT_TYPES
                or not rows
            ):
                raise RefusedError(f"{name} cannot be a dynamic table.")
            samples = np.asarray(samples).view(kind).reshape(specs.SAMPLE_ROWS, width)
        row = np.full(width, fill.view(kind).reshape(()))
        column = (table or Table(name, rows, rule)).add_column(row, samples)
        with self._lock:
            self._do_drop(numbers=[number])
            self._columns[number] = column

    def _do_drop(self, *, numbers: Sequence[int]) -> None:
        with self._lock:
            dropped = [column for number in numbers if (column := self._columns.pop(number, None))]
            if dropped:
                self._requests = {}
        ended = {column.table for column in dropped if not column.is_slot}
        self._rounds.forget(dropped)
        for column in dropped:
            if column.table not in ended:
                column.table.drop_slot(column)

    def _do_keep_only(self, *, numbers: Sequence[int], below: int) -> None:
        """Drops the parts that are not listed, but for those that are newer than the list."""
        self._do_drop(numbers=[each for each in self._columns.keys() - {*numbers} if each < below])

    def _do_has(self, *, number: int) -> Arrays:
        return [np.array(number in self._columns)]

    def _do_get(
        self, ids: Any = None, *, number: int, start: int = 0, stop: int = _MOST_ROWS
    ) -> Arrays:
        """Returns a range of the rows in use, or the rows of some numbers or ids."""
        column = self._column(number)

        def room(count: int) -> np.ndarray:
            _check_counts(self._most_bytes, count * column.row_bytes)
            raw = aligned(count * column.row_bytes)
            return raw.view(column.fill.dtype).reshape(count, len(column.fill))

        return [column.table.get(column, _rows(ids, start, stop), room)]

    def _do_set(self, values: np.ndarray, ids: Any = None, *, number: int, start: int = 0) -> None:
        column = self._column(number)
        self._rounds.note_set(column)
        if column.row_bytes:
            values = values.view(column.fill.dtype).reshape(-1, len(column.fill))
            column.table.set(_rows(ids, start, start + len(values)), {column: values})

    # Dynamic tables.

    def _do_entries(
        self, *, number: int, start: int = 0, stop: int = _MOST_ROWS, held: bool = False
    ) -> Arrays:
        return [self._dynamic(number).entries(_rows(None, start, stop), held=held)]

    def _do_edit(self, entries: np.ndarray, *, number: int) -> None:
        self._dynamic(number).edit(*entries.view(np.int64).reshape(-1, 2).T)

    def _do_make_way(self, ids: np.ndarray, *, number: int, quota: int) -> None:
        _check_counts(_MOST_DYNAMIC_ROWS, quota)
        self._dynamic(number).make_way(ids.view(np.int64), quota)

    def _do_clear(self, *, number: int) -> None:
        self._dynamic(number).clear()

    def _do_counts(self, *, numbers: Sequence[int]) -> Arrays:
        return [np.array(self._dynamic(number).counts(), np.int64) for number in numbers]

    def _do_held(self, *, numbers: Sequence[int]) -> Arrays:
        """Returns how many rows each part has not freed. Unlike `counts`, it scans none."""
        return [np.array([self._dynamic(number).state["live"] for number in numbers], np.int64)]

    def _do_set_counters(self, *, number: int, counters: Sequence[int]) -> None:
        _check_counts(specs.NEVER, counters[0])
        self._dynamic(number).set_counters(*counters)

    def _do_is_fresh(self, *, number: int) -> Arrays:
        return [np.array(self._dynamic(number).is_fresh(self._column(number)))]


def command(name: str, /, **options: Any) -> bytes:
    """Returns the text of a command for `Store.ask`."""
    return json.dumps([name, options]).encode()


def _rows(ids: np.ndarray | None, start: int, stop: int) -> Any:
    _check_counts(2 * _MOST_ROWS, start, stop)
    return range(start, stop) if ids is None else ids.view(np.int64)


def _check_counts(most: int, *counts: Any) -> None:
    for count in counts:
        if type(count) is not int or not 0 <= count <= most:
            raise RefusedError(f"{count!r} is not a whole number from 0 to {most:,}.")
