"""Recording which rows change, and keeping their old values for snapshots. The caller has the lock.

Each snapshot begins a new *era* of its table, and `changed` has the era of each row's last change.
So one array tells any number of checkpoints what has changed since theirs. It is made for the first
snapshot. The ids that lose their rows go to the ring `removed`, of which `removals` is the count.

Whatever changes a row first calls `touch`. At the row's first change after a snapshot that has yet
to read it, that copies all its columns to one record of `kept`, and notes one more than the number
of that record in `kept_at`. The reader puts the records that it is done with on the stack `free`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from psclient.store import records
from psclient.store.kernels.native import (
    column_at,
    copy,
    inlined,
    inner,
    int64s,
    kernel,
    snapshot_at,
    table_at,
    uint32s,
)

_COLUMN_BYTES = records.COLUMN.itemsize


@inner
def _keep(table: Any, place: int, era: int) -> None:
    """Copies a row that last changed in `era` to each snapshot that needs it."""
    for number in range(table.snapshot_count):
        snapshot = snapshot_at(int64s(table.snapshots)[number])
        if not (snapshot.since <= era < snapshot.era and snapshot.cursor <= place < snapshot.taken):
            continue
        if snapshot.free_count:
            snapshot.free_count -= 1
            record = np.int64(uint32s(snapshot.free)[snapshot.free_count])
        else:
            record, snapshot.used = snapshot.used, snapshot.used + 1
        uint32s(snapshot.kept_at)[place] = record + 1
        to = snapshot.kept + record * snapshot.row_bytes
        for position in range(snapshot.column_count):
            column = column_at(snapshot.columns + position * _COLUMN_BYTES)
            copy(to, column.address + place * column.row_bytes, column.row_bytes)
            to += column.row_bytes


@inlined
def touch(table: Any, place: int) -> None:
    """Must precede each change of a row."""
    if table.changed and uint32s(table.changed)[place] != table.era:
        if table.snapshot_count:
            _keep(table, place, np.int64(uint32s(table.changed)[place]))
        uint32s(table.changed)[place] = table.era


@inner
def touch_many(table: Any, count: int, found: int) -> None:
    """Touches the rows at the `count` places in `found`, or all if `count` is -1."""
    places, changed, era = int64s(found), uint32s(table.changed), table.era
    if not table.changed or table.all_changed_in == era:
        return
    if count < 0:
        for place in range(table.taken):
            touch(table, place)
        table.all_changed_in = 0 if table.is_dynamic else era
    elif table.snapshot_count:
        for i in range(count):
            if places[i] >= 0:
                touch(table, places[i])
    else:  # a loop that reads nothing of a row does not wait for memory
        for i in range(count):
            if places[i] >= 0:
                changed[places[i]] = era


@inner
def note_removal(table: Any, place: int) -> None:
    """Must precede the removal of a row of a dynamic table."""
    if table.changed:
        touch(table, place)
        key = int64s(table.entries)[2 * place]
        int64s(table.removed)[table.removals % table.removed_size] = key
        table.removals += 1


@kernel
def touch_rows(address: int, found: int, count: int) -> None:
    if count:
        touch_many(table_at(address), count, found)
