"""`Request`: the pull or the push of a step, as one ps checks it and carries it out.

The text of such a frame lists a *task* for each access of each part on that ps, as its kind, the
part's number, its flags, its rule and the numbers of its slots. A step sends the same text every
time, so a store makes each `Request` once.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psclient.store import records, specs
from psclient.store.frames import Frame, Purpose
from psclient.store.kernels import serving
from psclient.store.rounds import DenseUpdate, Rounds, UpdateGroup
from psclient.store.specs import BY_ROWS, SCATTERS, WITH_FACTOR, Kind, RefusedError
from psclient.store.table import Column

_ANY_SIZE = -1


class _Run(NamedTuple):
    """Some tasks that one call of a kernel carries out, and the groups that begin among them."""

    numbers: Sequence[int]
    tasks: np.ndarray
    groups: list[UpdateGroup]


class Request:
    """The tasks of one text. Any thread may run it.

    Args:
        column_of: Returns the column of a part's number, or raises.

    Attributes:
        groups: Its updates.

    Raises:
        RefusedError: A task does not suit its table.
    """

    def __init__(self, text: bytes, is_pull: bool, column_of: Callable[[int], Column]) -> None:
        self.groups: list[UpdateGroup] = []
        self._is_pull = is_pull
        self._columns: list[Column] = []  # of each record, which this keeps alive
        self._slots: list[Column] = []
        self._records: list[tuple[Any, ...]] = []
        self._sizes: list[int] = []  # of the request's arrays
        self._reply_sizes: list[int] = []
        self._actions: list[Any] = []  # in order: a function of the frame, or a `_Run`
        self._scatters: list[tuple[Column, int]] = []
        self._numbers = -1  # the array of the latest numbers
        for kind, number, flags, rule, slots in json.loads(text):
            if Kind(kind).is_pull != is_pull or not 0 <= flags < 16:
                raise RefusedError("A frame mixes pulls and pushes, or has an unknown flag.")
            self._add(Kind(kind), column_of(number), flags, rule, [*map(column_of, slots)])
        self._tasks = np.array(self._records, records.TASK)
        self._expected = np.array(self._sizes, np.int64)
        self._least_reply = np.array(self._reply_sizes, np.int64)
        self._actions = [self._run_of(a) if isinstance(a, range) else a for a in self._actions]
        tables = [column.table.state for column in self._columns]
        self._scratch = max([records.RUN, *(int(state["width"]) for state in tables)])
        is_wide = {bool(state["encoding"] == records.FLOAT64) for state in tables}
        self._types = [np.float64(0) if wide else np.float32(0) for wide in is_wide]

    def run(self, frame: Frame, rounds: Rounds) -> Frame | None:
        """Checks the whole frame, and then carries it out. It returns the reply to a pull."""
        starts, reply_sizes = np.empty(len(self._sizes), np.int64), self._least_reply.copy()
        reply_starts = np.empty(len(reply_sizes), np.int64)
        layouts = (self._expected, starts), (reply_sizes, reply_starts)
        problem, number, most_ids, total = serving.check(
            self._tasks, frame.address, len(frame.text), *layouts
        )
        if problem == records.MISLAID:
            raise RefusedError("The arrays of a frame are not those that its text calls for.")
        if problem:
            raise _refusal(self._columns[number], problem)
        frame.starts = starts.data
        for column, at in self._scatters:
            _check_scatter(column, frame.array(at), frame.array(at + 1))
        reply = Frame.blank(Purpose.DONE, b"", reply_sizes, total) if self._is_pull else None
        where = frame.address, starts, reply.address if reply else 0, reply_starts
        room = np.empty(self._scratch + most_ids, np.int64)
        for action in self._actions:
            if type(action) is not _Run:
                action(frame)
                continue
            numbers, tasks, groups = action
            if held := {index for group in groups for index in rounds.take(group, frame)}:
                numbers = [index for index in numbers if index not in held]
                tasks = self._tasks[numbers]
            for like in self._types:
                if (full := serving.serve(tasks, *where, room, self._scratch, like)) >= 0:
                    table = self._columns[numbers[full]].table
                    raise RefusedError(
                        f"One step has more different ids than {table.name} can hold, which is "
                        f"{table.rows:,} on this ps. Raise capacity, or use smaller "
                        "batches."
                    )
        return reply

    def _run_of(self, numbers: range) -> _Run:
        groups = [group for group in self.groups if group.first in numbers]
        return _Run(numbers, self._tasks[numbers.start : numbers.stop], groups)

    def _add(self, kind: Kind, column: Column, flags: int, rule: int, slots: list[Column]) -> None:
        table, at = column.table, len(self._sizes)
        by_id = kind in BY_ROWS
        if kind is Kind.NUMBERS:
            self._numbers = at
            self._sizes.append(8 * specs.NUMBER_COUNT)
        elif table.is_dynamic and not by_id:
            raise RefusedError(f"A step can use the dynamic table {table.name} only by its ids.")
        elif kind.is_pull or kind >= Kind.UPDATE:
            self._add_record(kind, column, flags, rule, slots)
        elif kind is Kind.SET:
            self._add_record(kind, column, 0, 0, [])
        elif kind is Kind.ADD and (dtype := column.fill.dtype.name) in records.ADDED_TYPES:
            self._add_record(kind, column, 0, records.ADDED_TYPES.index(dtype), [])
        elif kind in SCATTERS:
            self._sizes += _ANY_SIZE, _ANY_SIZE
            self._scatters.append((column, at))
            self._actions.append(functools.partial(_scatter, column, kind, at))
        else:
            has_factor = kind in WITH_FACTOR
            self._sizes += [column.values.nbytes] * kind.operand_count
            self._sizes[at] = column.fill.itemsize if has_factor else self._sizes[at]
            arrays = range(at, len(self._sizes))
            self._actions.append(functools.partial(_change, column, kind, arrays))

    def _add_record(
        self, kind: Kind, column: Column, flags: int, rule: int, slots: list[Column]
    ) -> None:
        table, at, reply = column.table, len(self._sizes), len(self._reply_sizes)
        if kind.is_pull:
            rule, slots = 0, []
            self._reply_sizes += column.values.nbytes * (kind is Kind.READ), 16 * table.is_dynamic
        elif kind >= Kind.UPDATE:
            self._check_update(column, rule, slots)
            if kind is Kind.UPDATE_ROWS:
                table.keep_history()
        if kind is Kind.UPDATE:
            working = specs.DTYPES[specs.working_dtype(column.fill.dtype.name)]
            self._sizes.append(column.values.size * working.itemsize)
        elif kind in BY_ROWS:
            self._sizes += [_ANY_SIZE] * records.REQUEST_ARRAYS
        elif kind is not Kind.READ:
            self._sizes.append(column.values.nbytes)
        addresses = [slot.block.address for slot in slots] + [0] * (3 - len(slots))
        place = table.address, column.block.address, column.row_bytes, at, reply, self._numbers
        self._records.append((addresses, kind, flags, rule, *place))
        if kind >= Kind.UPDATE:
            self._add_to_group(kind, rule, column, slots)
        self._columns.append(column)
        self._slots += slots
        # A round may be applied before a run, so an update begins a new one after any other write.
        follows = self._actions and isinstance(self._actions[-1], range)
        follows = follows and not self._records[-2][1] < Kind.UPDATE <= kind
        first = self._actions.pop().start if follows else len(self._records) - 1
        self._actions.append(range(first, len(self._records)))

    def _add_to_group(self, kind: Kind, rule: int, column: Column, slots: list[Column]) -> None:
        index = len(self._records) - 1
        if not self.groups or self.groups[-1].numbers != self._numbers:
            self.groups.append(UpdateGroup(index, self._numbers, rule, [], []))
        self.groups[-1].columns.append(column)
        if kind is Kind.UPDATE:
            task = np.array(self._records[-1:], records.TASK)
            self.groups[-1].dense.append(DenseUpdate(index, task, column, slots))

    def _check_update(self, column: Column, rule: int, slots: list[Column]) -> None:
        table, dtype = column.table, column.fill.dtype.name
        row = (1 if rule == specs.ROWWISE else len(column.fill)), specs.working_dtype(dtype)
        if (
            self._numbers < 0
            or specs.SLOT_COUNTS.get(rule) != len(slots)
            or dtype not in specs.FLOAT_TYPES
            or column.is_slot
            or any(s.table is not table or (len(s.fill), s.fill.dtype.name) != row for s in slots)
        ):
            raise RefusedError(f"An update of {table.name} has the wrong rule, slots or type.")


def _change(column: Column, kind: Kind, arrays: range, frame: Frame) -> None:
    column.table.change(column, kind, *(frame.array(at, column.fill.dtype) for at in arrays))


def _check_scatter(column: Column, ids: np.ndarray, values: np.ndarray) -> None:
    if len(ids) % 8 or len(values) != len(ids) // 8 * column.row_bytes:
        raise _refusal(column, records.MALFORMED)
    if ids.view(np.uint64).max(initial=0) >= max(column.table.rows, not len(ids)):
        raise _refusal(column, records.OUT_OF_RANGE)


def _scatter(column: Column, kind: Kind, at: int, frame: Frame) -> None:
    ids = frame.array(at, np.int64)
    values = frame.array(at + 1, column.fill.dtype).reshape(len(ids), len(column.fill))
    column.table.set(ids, {column: values}, add=kind is Kind.ADD_ROWS)


def _refusal(column: Column, problem: int) -> RefusedError:
    what = "is out of range" if problem == records.OUT_OF_RANGE else "has arrays of the wrong sizes"
    return RefusedError(f"A request for rows of {column.table.name} {what}.")
