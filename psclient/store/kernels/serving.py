"""Checking and carrying out the reads and updates of one request, for all its tables at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from psclient.store import frames, records
from psclient.store.kernels import index, rules
from psclient.store.kernels.changes import touch_many
from psclient.store.kernels.native import (
    AHEAD,
    clear,
    copy,
    copy_row,
    float64s,
    floats,
    head_at,
    inner,
    int32s,
    int64s,
    kernel,
    lay_out,
    lock,
    pasted,
    prefetch_row,
    size_of,
    table_at,
    uint32s,
    unlock,
)
from psclient.store.records import COUNTS, IDS, QUOTA, ROWS, SIGHTINGS, SQUARES, SUMS
from psclient.store.specs import ADMITS, BEGINS_STEP, SQUARING_RULES, Kind

_READ, _LOOK_UP, _UPDATE_ROWS = map(int, [Kind.READ, Kind.LOOK_UP, Kind.UPDATE_ROWS])
_SET, _ADD = int(Kind.SET), int(Kind.ADD)
_FLOAT32, _FLOAT64 = map(records.ADDED_TYPES.index, ["float32", "float64"])
_SQUARING = sum(1 << rule for rule in SQUARING_RULES)


@inner
def _check_rows(task: Any, base: int, starts: Any, sizes: Any) -> tuple[int, int]:
    """Returns what is wrong with the arrays of a task by rows, if anything, and its ids' count."""
    table, at = table_at(task.table), task.array
    (count, odd), repeats = divmod(sizes[at + IDS], 8 if table.is_dynamic else 4), 0
    admits, squares = task.flags & ADMITS != 0, _SQUARING >> task.rule & 1 != 0
    if odd or sizes[at + SIGHTINGS] != 4 * count * (admits or squares):
        return records.MALFORMED, count
    ids, sightings = uint32s(base + starts[at + IDS]), int32s(base + starts[at + SIGHTINGS])
    unseen = beyond = 0
    for i in range(sizes[at + SIGHTINGS] // 4):
        unseen += sightings[i] < 1
        repeats += sightings[i] > 1
    row_bytes = (task.kind == _UPDATE_ROWS) * table.width
    row_bytes *= 8 if table.encoding == records.FLOAT64 else 4
    if (
        unseen
        or sizes[at + QUOTA] != 16 * table.is_dynamic
        or sizes[at + SUMS] != count * row_bytes
        or sizes[at + SQUARES] != squares * repeats * row_bytes
    ):
        return records.MALFORMED, count
    for i in range(0 if table.is_dynamic else count):
        beyond += ids[i] >= table.rows
    return records.OUT_OF_RANGE if beyond else 0, count


@kernel
def check(tasks: Any, base: int, text_bytes: int, request: Any, reply: Any) -> Any:
    """Checks the frame at the address `base`, and lays it and its reply out.

    `request` and `reply` each have the sizes that do not depend on ids, and room for the starts. It
    returns what is wrong, the number of that task, the most ids of a task, and the reply's bytes.
    """
    (expected, starts), (reply_sizes, reply_starts), most = request, reply, 0
    sizes = int64s(base + frames.HEAD_BYTES)
    if head_at(base).arrays != len(expected):
        return records.MISLAID, 0, 0, 0
    if head_at(base).total != lay_out(sizes, starts, 0, len(expected), text_bytes):
        return records.MISLAID, 0, 0, 0
    for at in range(len(expected)):
        if expected[at] >= 0 and sizes[at] != expected[at]:
            return records.MISLAID, 0, 0, 0
    for number in range(len(tasks)):
        task = tasks[number]
        if task.kind == _LOOK_UP or task.kind == _UPDATE_ROWS:
            problem, count = _check_rows(task, base, starts, sizes)
            if problem:
                return problem, number, 0, 0
            most = max(most, count)
            if task.kind == _LOOK_UP:
                reply_sizes[task.reply + ROWS] = count * task.row_bytes
    return 0, 0, most, lay_out(reply_sizes, reply_starts, 0, len(reply_sizes), 0)


@pasted
def _gather(
    table: Any, task: Any, count: int, found: int, out: int, scratch: int, like: Any
) -> None:
    places, size, column, follows = int64s(found), task.row_bytes, task.column, table.rule
    for i in range(-AHEAD, count):
        if i + AHEAD < count and places[i + AHEAD] >= 0:
            prefetch_row(column + places[i + AHEAD] * size, size)
            if follows:
                rules.prefetch_state(table, table.rule, table.slots, places[i + AHEAD], like)
        if i < 0:
            continue
        if places[i] < 0:
            clear(out + i * size, size)
            continue
        if follows:
            rules.catch_up(table, places[i], scratch, like)
        copy_row(out + i * size, column + places[i] * size, size)


@pasted
def _admit(table: Any, arrays: Any, count: int, found: int, scratch: int, like: Any) -> bool:
    """Does `index.admit`. An increment needs each row that this has changed to catch up."""
    ids, sightings, quota = arrays
    has_room = index.admit(table, ids, sightings, count, quota, found)
    if table.rule and (table.admit_after > 1 or not has_room):  # or else the step does so
        for i in range(count):
            if int64s(found)[i] >= 0:
                rules.catch_up(table, int64s(found)[i], scratch, like)
    return has_room


@inner
def _write(table: Any, task: Any, given: int) -> None:
    """Replaces all of a column, or adds to it."""
    target, size, single = task.column, table.rows * task.row_bytes, np.float32(0)
    touch_many(table, np.int64(-1), np.int64(0))
    if task.kind == _SET:
        copy(target, given, size)
    elif task.rule == _FLOAT32:
        for j in range(size // 4):
            floats(target, single)[j] += floats(given, single)[j]
    elif task.rule == _FLOAT64:
        for j in range(size // 8):
            float64s(target)[j] += float64s(given)[j]
    else:
        for j in range(size // 8):
            int64s(target)[j] += int64s(given)[j]


@kernel
def serve(
    tasks: Any,
    base: int,
    starts: Any,
    reply: int,
    reply_starts: Any,
    room: Any,
    row: int,
    like: Any,
) -> int:
    """Carries out the tasks whose tables work in the type of `like`, each under its table's lock.

    It returns the number of a task with too many ids, which ends it, or else -1. The first `row`
    numbers of `room` are for a row or a run, and the others for the places of any task's ids.
    """
    sizes, scratch = int64s(base + frames.HEAD_BYTES), np.int64(room.ctypes.data)
    for number in range(len(tasks)):
        task = tasks[number]
        table, at = table_at(task.table), task.array
        if (table.encoding == records.FLOAT64) != (size_of(like) == 8):
            continue
        count, found, counts, sums, squares = np.int64(-1), np.int64(0), 0, 0, 0
        lock(task.table)
        if task.kind == _LOOK_UP or task.kind == _UPDATE_ROWS:
            count, ids, found = sizes[at + IDS] // 4, base + starts[at + IDS], scratch + 8 * row
            if not table.is_dynamic:
                for i in range(count):
                    int64s(found)[i] = uint32s(ids)[i]
            else:
                count //= 2
                uses = ids, base + starts[at + SIGHTINGS], base + starts[at + QUOTA]
                if task.flags & BEGINS_STEP:
                    table.step, table.used_now = table.step + 1, 0
                if not task.flags & ADMITS:
                    index.find_admitted(table, ids, count, found)
                elif not _admit(table, uses, count, found, scratch, like):
                    unlock(task.table)
                    return number
                elif table.admit_after > 1:
                    index.keep_admitted(table, count, found)
        if task.kind == _READ:
            rules.settle_all(table, scratch, like)
            copy(reply + reply_starts[task.reply + ROWS], task.column, table.rows * task.row_bytes)
        elif task.kind == _LOOK_UP:
            out = reply + reply_starts[task.reply + ROWS]
            _gather(table, task, count, found, out, scratch, like)
            if table.is_dynamic:
                state = int64s(reply + reply_starts[task.reply + COUNTS])
                state[0], state[1] = table.live, table.version
        elif task.kind == _SET or task.kind == _ADD:
            rules.settle_all(table, scratch, like)
            _write(table, task, base + starts[at])
        else:
            sums = base + starts[at + (SUMS if task.kind == _UPDATE_ROWS else 0)]
            if task.kind == _UPDATE_ROWS and _SQUARING >> task.rule & 1:
                counts, squares = base + starts[at + SIGHTINGS], base + starts[at + SQUARES]
            arrays = base + starts[task.numbers], sums, squares, counts, scratch
            rules.update(table, task, arrays, count, found, like)
        unlock(task.table)
    return -1
