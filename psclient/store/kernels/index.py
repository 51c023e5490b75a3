"""Which id has which row of a dynamic table, and which row makes way. The caller has the lock.

The *index* is a hash table with linear probing, in which each cell is 0 or one more than the place
of a row. The bits above `place_mask` are a *tag* from the id's hash, so a search seldom reads the
entry of another id. The index grows with the table. Free rows below `taken` form a list, through
their ids.

A new id takes the row that has been unused for longest. A list in order of use would cost several
cache misses at each lookup. So a scan lists the oldest sixteenth of the rows, and a listed row is
passed over if it has been used since.

A part evicts once it has `quota` rows. Callers work the quotas out from the counts of all parts,
so that the table as a whole holds exactly its capacity.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from psclient.store import records
from psclient.store.kernels.changes import note_removal, touch, touch_many
from psclient.store.kernels.native import (
    AHEAD,
    column_at,
    copy_row,
    inlined,
    inner,
    int32s,
    int64s,
    kernel,
    mix,
    prefetch,
    table_at,
    uint16s,
    uint32s,
)
from psclient.store.specs import ADMITTED, LOW_BITS, SAMPLE_ROWS, STEP_SHIFT

_COLUMN_BYTES = records.COLUMN.itemsize
_BLOCK = 128  # so many ids go through each stage of a search together


@inlined
def _home(key: int, size: int) -> Any:
    return np.int64((mix(key) & np.uint64(0xFFFFFFFF)) * np.uint64(size) >> np.uint64(32))


@inlined
def _tag(table: Any, key: int) -> Any:
    """Returns bits that tell neither an id's home nor its bucket."""
    return np.int64(mix(key) >> np.uint64(16)) & 0xFFFF0000 & ~table.place_mask


@inlined
def _place_in(table: Any, cell: int) -> Any:
    """Returns the place that a cell has, or -1."""
    return (uint32s(table.index)[cell] & table.place_mask) - 1


@inlined
def _next_match(table: Any, cell: int, tag: int) -> int:
    """Returns the first cell from `cell` on that is empty or has a tag."""
    index = uint32s(table.index)
    while (index[cell] != 0) & (index[cell] & ~table.place_mask != tag):
        cell = cell + 1 if cell + 1 < table.index_size else 0
    return cell


@inlined
def _search(table: Any, key: int, cell: int) -> int:
    """Goes on from a match to the cell that has an id, or else the empty one where it belongs."""
    index, entries = uint32s(table.index), int64s(table.entries)
    while index[cell] and entries[2 * _place_in(table, cell)] != key:
        cell = _next_match(table, cell + 1 if cell + 1 < table.index_size else 0, _tag(table, key))
    return cell


@inner
def _cell_of(table: Any, key: int) -> int:
    return _search(table, key, _next_match(table, _home(key, table.index_size), _tag(table, key)))


@inner
def find(table: Any, ids: int, count: int, found: int) -> None:
    """Writes the place of each id's row to `found`, or -1 if it has none."""
    keys, places = int64s(ids), int64s(found)
    for first in range(0, count, _BLOCK):
        block = range(first, min(first + _BLOCK, count))
        for i in block:
            places[i] = _home(keys[i], table.index_size)
            prefetch(table.index + 4 * places[i])
        for i in block:
            places[i] = _next_match(table, places[i], _tag(table, keys[i]))
            prefetch(table.entries + 16 * max(0, _place_in(table, places[i])))
        for i in block:
            places[i] = _place_in(table, _search(table, keys[i], places[i]))


@inner
def _remove(table: Any, place: int) -> None:
    index, entries, size = uint32s(table.index), int64s(table.entries), table.index_size
    note_removal(table, place)
    gap = cell = _cell_of(table, entries[2 * place])
    while True:  # later cells move up, so that no search ends at the gap too soon
        cell = cell + 1 if cell + 1 < size else 0
        if not index[cell]:
            break
        home = _home(entries[2 * _place_in(table, cell)], size)
        if (cell - home + size * (cell < home)) >= (cell - gap + size * (cell < gap)):
            index[gap], gap = index[cell], cell
    index[gap] = 0
    table.used_now -= entries[2 * place + 1] >> STEP_SHIFT == table.step
    entries[2 * place], entries[2 * place + 1] = table.free, 0
    table.free, table.live = place + 1, table.live - 1


@inner
def _list_oldest(table: Any) -> None:
    """Lists rows by a counting sort of their steps. Each item is a step's number and a place."""
    entries, listed, bins = int64s(table.entries), int64s(table.oldest), int32s(table.bins)
    size, first, total = table.oldest_size, table.step, 0
    for place in range(table.taken):
        if entries[2 * place + 1]:
            first = min(first, entries[2 * place + 1] >> STEP_SHIFT)
    span = min(size, table.step - first + 1)
    for age in range(span):
        bins[age] = 0
    for place in range(table.taken):
        age = (entries[2 * place + 1] >> STEP_SHIFT) - first
        if entries[2 * place + 1] and age < span:
            bins[age] += 1
    for age in range(span):
        bins[age], total = total, total + bins[age]
    for place in range(table.taken):
        age = (entries[2 * place + 1] >> STEP_SHIFT) - first
        if entries[2 * place + 1] and age < span and bins[age] < size:
            listed[bins[age]] = age << 32 | place
            bins[age] += 1
    table.oldest_step, table.oldest_at, table.oldest_end = first, 0, min(total, size)


@inlined
def _prepare_removals(table: Any, items: int) -> None:
    """Asks for what three listed rows will need: an entry, a cell, and its neighbours' entries."""
    listed, entries, size = int64s(items), int64s(table.entries), table.index_size
    prefetch(table.entries + 16 * (listed[AHEAD] & 0xFFFFFFFF))
    prefetch(table.index + 4 * _home(entries[2 * (listed[AHEAD * 2 // 3] & 0xFFFFFFFF)], size))
    cell = _home(entries[2 * (listed[AHEAD // 3] & 0xFFFFFFFF)], size)
    while cell < size and uint32s(table.index)[cell]:
        prefetch(table.entries + 16 * _place_in(table, cell))
        cell += 1


@inner
def _make_way(table: Any, keep: int, least_step: int) -> None:
    """Removes the oldest rows, until at most `keep` are left and none is before `least_step`."""
    entries, listed = int64s(table.entries), int64s(table.oldest)
    while table.live > keep or (table.live and least_step > table.oldest_step):
        if table.oldest_at == table.oldest_end:
            _list_oldest(table)
        item = listed[table.oldest_at]
        place, step = item & 0xFFFFFFFF, table.oldest_step + (item >> 32)
        if table.oldest_at + AHEAD < table.oldest_end:
            _prepare_removals(table, table.oldest + 8 * table.oldest_at)
        mark = entries[2 * place + 1]
        if mark and mark >> STEP_SHIFT == step:
            if step >= least_step and table.live <= keep:
                return
            table.evictions += step >= least_step and (mark & ADMITTED) != 0
            _remove(table, place)
        table.oldest_at += 1


@inlined
def _pick(row: Any, samples: Any, width: int, bits: int) -> None:
    sample, stride = bits % SAMPLE_ROWS, (bits >> 32) % (SAMPLE_ROWS - 1) + 1
    for column in range(width):
        row[column] = samples[(sample + column * stride) % SAMPLE_ROWS * width + column]


@inner
def _start_row(table: Any, place: int, key: int) -> None:
    """Gives a row fresh slots, and a value whose columns come from samples that its id picks.

    So any initializer works, a seeded one gives different ids different rows, and an id starts
    with the same row whichever worker meets it first.
    """
    width, bits = table.width, np.int64(mix(~key) >> np.uint64(1))
    if table.encoding == records.FLOAT32:
        _pick(uint32s(table.values + 4 * place * width), uint32s(table.samples), width, bits)
    elif table.encoding == records.FLOAT64:
        _pick(int64s(table.values + 8 * place * width), int64s(table.samples), width, bits)
    else:
        _pick(uint16s(table.values + 2 * place * width), uint16s(table.samples), width, bits)
    for number in range(table.column_count):
        slot = column_at(table.columns + number * _COLUMN_BYTES)
        copy_row(slot.address + place * slot.row_bytes, slot.fill, slot.row_bytes)
    if table.rule:
        uint32s(table.stamps)[place] = table.now


@inner
def _make_room_for(table: Any, count: int) -> None:
    """Doubles the index until so many ids fill less than half, or it is as large as it gets."""
    index, entries, size = uint32s(table.index), int64s(table.entries), table.index_size
    while 2 * count >= size and size < table.index_most:
        size = min(2 * size, table.index_most)
    if size == table.index_size:
        return
    table.index_size = size
    for cell in range(size):
        index[cell] = 0
    for place in range(table.taken):
        if place + 2 * AHEAD < table.taken:
            prefetch(table.index + 4 * _home(entries[2 * (place + 2 * AHEAD)], size))
        if entries[2 * place + 1]:
            cell = _home(entries[2 * place], size)
            while index[cell]:
                cell = cell + 1 if cell + 1 < size else 0
            index[cell] = _tag(table, entries[2 * place]) | place + 1


@inlined
def _take_place(table: Any, cell: int, key: int, mark: int) -> np.int64:
    """Gives a new id an empty cell and a place, whose row the caller must write. There is room."""
    entries = int64s(table.entries)
    touch(table, table.free - 1 if table.free else table.taken)
    if table.free:
        place, table.free = table.free - 1, entries[2 * table.free - 2]
    else:
        place, table.taken = table.taken, table.taken + 1
    uint32s(table.index)[cell] = _tag(table, key) | place + 1
    entries[2 * place], entries[2 * place + 1] = key, mark
    table.live += 1
    table.used_now += mark >> STEP_SHIFT == table.step
    return np.int64(place)


@inner
def _insert(table: Any, key: int, mark: int) -> np.int64:
    """Returns the place of an id, and gives it one with `mark` if it has none. There is room."""
    if 2 * table.live >= table.index_size:
        _make_room_for(table, table.live)
    cell = _cell_of(table, key)
    if not uint32s(table.index)[cell]:
        _start_row(table, _take_place(table, cell, key, mark), key)
    return _place_in(table, cell)


@inner
def admit(table: Any, ids: int, counts: int, count: int, quota: int, found: int) -> bool:
    """Counts a use of some ids, finds or makes their rows, and writes their places to `found`.

    It returns `False`, and makes no row, if this step has used more ids than the part has room for.
    They may be more than its quota, since ids spread by chance. A call with none then removes some.
    """
    keys, sightings, places = int64s(ids), int32s(counts), int64s(found)
    entries, now, least = int64s(table.entries), table.step << STEP_SHIFT, table.step
    least -= table.expire_after
    if table.quota_version <= int64s(quota)[1] <= table.version:  # another may have a newer one
        table.quota = max(1, min(table.rows, int64s(quota)[0]))
        table.quota_version = int64s(quota)[1]
    table.version += 1
    _make_way(table, table.rows, least)
    new = waiting = 0
    for first in range(0, count, _BLOCK):  # each while its entries are at hand
        size = min(_BLOCK, count - first)
        find(table, ids + 8 * first, size, found + 8 * first)
        touch_many(table, size, found + 8 * first)
        for i in range(first, first + size):
            mark = entries[2 * places[i] + 1] if places[i] >= 0 else 0
            new, waiting = new + (places[i] < 0), waiting + (mark & ADMITTED == 0)
            if places[i] >= 0 and mark < now:
                entries[2 * places[i] + 1] = now | (mark & LOW_BITS)
                table.used_now += 1
    if table.used_now + new > table.rows:
        return False
    _make_way(table, max(table.quota - new, table.used_now if count else 0), least)
    for i in range(count if waiting else 0):
        seen = np.int64(sightings[i])
        if new and i + AHEAD < count:
            prefetch(table.index + 4 * _home(keys[i + AHEAD], table.index_size))
        if places[i] < 0:
            places[i] = _insert(table, keys[i], now + 1)
        else:
            mark = entries[2 * places[i] + 1]
            if mark & ADMITTED:
                continue
            seen += mark & LOW_BITS
            if seen >= table.admit_after:
                _start_row(table, places[i], keys[i])  # weight decay may have reached it meanwhile
        entries[2 * places[i] + 1] = now | (ADMITTED if seen >= table.admit_after else seen)
        table.admissions += seen >= table.admit_after
    return True


@inner
def find_admitted(table: Any, ids: int, count: int, found: int) -> None:
    """Does what `find` and `keep_admitted` do."""
    for first in range(0, count, _BLOCK):
        find(table, ids + 8 * first, min(_BLOCK, count - first), found + 8 * first)
        keep_admitted(table, min(_BLOCK, count - first), found + 8 * first)


@inner
def keep_admitted(table: Any, count: int, found: int) -> None:
    """Replaces by -1 the place of each row that is not admitted, or has expired."""
    places, entries = int64s(found), int64s(table.entries)
    least = table.step + 1 - table.expire_after
    for i in range(count):
        if places[i] >= 0:
            mark = entries[2 * places[i] + 1]
            if not mark & ADMITTED or mark >> STEP_SHIFT < least:
                places[i] = -1


@kernel
def place_ids(address: int, ids: int, count: int, expected: int, found: int) -> None:
    """Admits some ids at once, and writes their places to `found`. The caller writes their rows.

    There is room for them. The index grows for the `expected` number of ids in one go.
    """
    table, keys, places = table_at(address), int64s(ids), int64s(found)
    _make_room_for(table, max(expected, table.live + count))
    entries, mark = int64s(table.entries), table.step << STEP_SHIFT | ADMITTED
    for i in range(count):
        if i % _BLOCK == 0:  # which brings the next into the cache
            find(table, ids + 8 * i, min(_BLOCK, count - i), found + 8 * i)
        cell = _cell_of(table, keys[i])
        places[i] = place = _place_in(table, cell)
        if place >= 0:
            touch(table, place)
            table.used_now += entries[2 * place + 1] >> STEP_SHIFT < table.step
            table.admissions += not entries[2 * place + 1] & ADMITTED
            entries[2 * place + 1] = mark
        else:
            places[i] = _take_place(table, cell, keys[i], mark)
            table.admissions += 1


@inner
def _set_step(table: Any, place: int, step: int) -> None:
    entries = int64s(table.entries)
    entries[2 * place + 1] = step << STEP_SHIFT | entries[2 * place + 1] & LOW_BITS


@kernel
def make_way(address: int, ids: int, count: int, quota: int, found: int) -> None:
    """Evicts the oldest rows until some ids would fit within `quota`. None of those is evicted.

    They are marked with the next step meanwhile, which `_list_oldest` leaves out.
    """
    table, places, entries = table_at(address), int64s(found), int64s(table_at(address).entries)
    _make_way(table, table.rows, table.step - table.expire_after)
    find(table, ids, count, found)
    touch_many(table, count, found)
    new = 0
    for i in range(count):
        new += places[i] < 0
        if places[i] >= 0:
            table.used_now += entries[2 * places[i] + 1] >> STEP_SHIFT < table.step
            _set_step(table, places[i], table.step + 1)
    _make_way(table, max(quota, count) - new, 0)
    for i in range(count):
        if places[i] >= 0:
            _set_step(table, places[i], table.step)


@kernel
def edit(address: int, ids: int, marks: int, count: int, found: int) -> bool:
    """Finds some ids. Given `marks`, it also sets theirs, and a mark of 0 removes an id.

    It returns `False` if an id has found no room. No mark may be from a step that is yet to come.
    """
    table, keys, entries = table_at(address), int64s(ids), int64s(table_at(address).entries)
    if not marks:
        find(table, ids, count, found)
        return True
    table.oldest_at = table.oldest_end = table.oldest_step = 0
    for i in range(count):
        mark = int64s(marks)[i]
        place = _place_in(table, _cell_of(table, keys[i]))
        if place >= 0 and mark:
            touch(table, place)
            if mark < entries[2 * place + 1] or entries[2 * place + 1] & ~mark & ADMITTED:
                note_removal(table, place)  # a served model may have to drop it
            table.used_now -= entries[2 * place + 1] >> STEP_SHIFT == table.step
            table.used_now += mark >> STEP_SHIFT == table.step
            entries[2 * place + 1] = mark
        elif place >= 0:
            _remove(table, place)
        elif mark:
            if table.live == table.rows:
                return False
            _insert(table, keys[i], mark)
    return True
