"""Checking and carrying out the reads and updates of one request, for all its tables at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from psclient.store import records
from psclient.store.kernels import index, rules
from psclient.store.kernels.native import (
    AHEAD,
    copy,
    inner,
    int32s,
    int64s,
    kernel,
    lock,
    prefetch,
    size_of,
    table_at,
    uint16s,
    uint32s,
    unlock,
)
from psclient.store.records import COUNTS, IDS, QUOTA, ROWS, SIGHTINGS, SQUARES, SUMS
from psclient.store.specs import ADMITS, BEGINS_STEP, SQUARING_RULES, Kind

_READ, _LOOK_UP, _UPDATE_ROWS = map(int, [Kind.READ, Kind.LOOK_UP, Kind.UPDATE_ROWS])
_SQUARING = sum(1 << rule for rule in SQUARING_RULES)


@kernel
def check(tasks: Any, addresses: Any, sizes: Any) -> tuple[int, int]:
    """Returns what is wrong with the arrays of the first faulty task by rows, and its number."""
    for number in range(len(tasks)):
        task = tasks[number]
        if task.kind != _LOOK_UP and task.kind != _UPDATE_ROWS:
            continue
        table, at = table_at(task.table), task.array
        (count, odd), repeats = divmod(sizes[at + IDS], 8 if table.is_dynamic else 4), 0
        admits, squares = task.flags & ADMITS != 0, _SQUARING >> task.rule & 1 != 0
        if odd or sizes[at + SIGHTINGS] != 4 * count * (admits or squares):
            return records.MALFORMED, number
        ids, sightings = uint32s(addresses[at + IDS]), int32s(addresses[at + SIGHTINGS])
        for i in range(sizes[at + SIGHTINGS] // 4):
            if sightings[i] < 1:
                return records.MALFORMED, number
            repeats += sightings[i] > 1
        row_bytes = (task.kind == _UPDATE_ROWS) * table.width
        row_bytes *= 8 if table.encoding == records.FLOAT64 else 4
        if (
            sizes[at + QUOTA] != 16 * table.is_dynamic
            or sizes[at + SUMS] != count * row_bytes
            or sizes[at + SQUARES] != squares * repeats * row_bytes
        ):
            return records.MALFORMED, number
        for i in range(0 if table.is_dynamic else count):
            if ids[i] >= table.rows:
                return records.OUT_OF_RANGE, number
    return 0, 0


@inner
def _gather(
    table: Any, task: Any, count: int, found: int, out: int, scratch: int, like: Any
) -> None:
    places, size, column = int64s(found), task.row_bytes, task.column
    for i in range(count):
        if i + AHEAD < count:
            prefetch(column + places[i + AHEAD] * size)
        if places[i] < 0:
            for j in range(size // 2):
                uint16s(out + i * size)[j] = 0
            continue
        if table.rule:
            rules.catch_up(table, places[i], scratch, like)
        copy(out + i * size, column + places[i] * size, size)


@inner
def _admit(
    table: Any, addresses: Any, at: int, count: int, found: int, scratch: int, like: Any
) -> bool:
    """Does `index.admit`. An increment needs each row that this has changed to catch up."""
    ids, counts, quota = addresses[at + IDS], addresses[at + SIGHTINGS], addresses[at + QUOTA]
    has_room = index.admit(table, ids, counts, count, quota, found)
    if table.rule and (table.admit_after > 1 or not has_room):  # or else the step does so
        for i in range(count):
            if int64s(found)[i] >= 0:
                rules.catch_up(table, int64s(found)[i], scratch, like)
    return has_room


@kernel
def serve(tasks: Any, addresses: Any, sizes: Any, replies: Any, scratch: Any, like: Any) -> int:
    """Carries out the tasks whose tables work in the type of `like`, each under its table's lock.

    It returns the number of a task with too many ids, which ends it, or else -1. `scratch` has the
    addresses of room for the places of any task's ids, and for a row and a run of float64.
    """
    for number in range(len(tasks)):
        task = tasks[number]
        table, at = table_at(task.table), task.array
        if (table.encoding == records.FLOAT64) != (size_of(like) == 8):
            continue
        count, found, counts, sums, squares = np.int64(-1), np.int64(0), 0, 0, 0
        lock(task.table)
        if task.kind == _LOOK_UP or task.kind == _UPDATE_ROWS:
            count, ids, found = sizes[at + IDS] // 4, addresses[at + IDS], scratch[0]
            if not table.is_dynamic:
                for i in range(count):
                    int64s(found)[i] = uint32s(ids)[i]
            else:
                count //= 2
                if task.flags & BEGINS_STEP:
                    table.step, table.used_now = table.step + 1, 0
                if not task.flags & ADMITS:
                    index.find(table, ids, count, found)
                elif not _admit(table, addresses, at, count, found, scratch[1], like):
                    unlock(task.table)
                    return number
                index.keep_admitted(table, count, found)
        if task.kind == _READ:
            rules.settle_all(table, scratch[1], like)
            copy(replies[task.reply + ROWS], task.column, table.rows * task.row_bytes)
        elif task.kind == _LOOK_UP:
            _gather(table, task, count, found, replies[task.reply + ROWS], scratch[1], like)
            if table.is_dynamic:
                state = int64s(replies[task.reply + COUNTS])
                state[0], state[1] = table.live, table.version
        else:
            sums = addresses[at + (SUMS if task.kind == _UPDATE_ROWS else 0)]
            if task.kind == _UPDATE_ROWS and _SQUARING >> task.rule & 1:
                counts, squares = addresses[at + SIGHTINGS], addresses[at + SQUARES]
            arrays = addresses[task.numbers], sums, squares, counts, scratch[1]
            rules.update(table, task, arrays, count, found, like)
        unlock(task.table)
    return -1
