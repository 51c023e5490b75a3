"""A caller's side of a step: each id goes to its part once, and each row comes back once.

The `ids` of all accesses are one vector, in which `ends` says where each *segment* ends. `route`
lists each different id of a segment in `distinct`, from number 1 on, and gives those numbers in
`which`. `lasts` has the number of each segment's last.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from psclient.store import records
from psclient.store.frames import HEAD_BYTES
from psclient.store.kernels.lanes import LANES, load, store
from psclient.store.kernels.native import (
    AHEAD,
    clear,
    copy,
    copy_row,
    floats,
    head_at,
    inner,
    int32s,
    int64s,
    kernel,
    lay_out,
    mix,
    prefetch_row,
    size_of,
    uint32s,
)
from psclient.store.records import COUNTS, IDS, QUOTA, ROWS, SIGHTINGS, SQUARES, SUMS
from psclient.store.specs import BUCKET_BITS

CELLS_PER_ID = 8
"""The hash table in which a segment's ids meet has from half as many cells to as many."""


@inner
def _bucket(key: int) -> np.int64:
    return np.int64(mix(key) >> np.uint64(64 - BUCKET_BITS))


@kernel
def buckets(ids: Any, found: Any) -> None:
    """Writes the bucket of each id to `found`."""
    for i in range(len(ids)):
        found[i] = _bucket(ids[i])


@inner
def _list_distinct(ids: Any, span: Any, wrap: int, work: Any, cells: Any, earlier: int) -> int:
    """Lists the different ids of a span after the `earlier` ones, and returns the last's number."""
    (which, distinct, _), last, bits = work, earlier, 1
    while 2 << bits <= CELLS_PER_ID * (span[1] - span[0]):
        bits += 1
    for i in range(np.uint64(span[0]), np.uint64(span[1])):
        key = ids[i] + (ids[i] >> 63 & wrap)
        cell = np.uint64(key * -0x61C8864680B583EB) >> np.uint64(64 - bits)
        while cells[cell] > earlier and distinct[cells[cell]].key != key:
            cell = (cell + np.uint64(1)) & np.uint64((1 << bits) - 1)
        number = cells[cell]
        if number > earlier:
            distinct[number].seen += 1
        else:  # the cell is empty, or is from an earlier segment
            last += 1
            cells[cell] = number = np.uint32(last)
            distinct[number].key, distinct[number].seen = key, 1
        which[i] = number
    return last


@kernel
def route(ids: Any, ends: Any, routes: Any, work: Any, cells: Any, layout: Any) -> tuple[int, int]:
    """Finds the distinct ids of each piece, and lays the requests out. `cells` is zeros.

    It returns what is wrong, if anything, and the number of that segment.
    """
    (segments, pieces, frames), (_, distinct, lasts), (sizes, starts, totals) = routes, work, layout
    start = last = np.int64(0)
    for number in range(len(segments)):
        segment, earlier = segments[number], last
        wrap = segment.rows * segment.wraps
        last = lasts[number] = _list_distinct(ids, (start, ends[number]), wrap, work, cells, last)
        if segment.admits and last - earlier > segment.rows:
            return records.TOO_MANY_IDS, number
        for each in range(earlier + 1, last + 1):
            one, piece, span = distinct[each], segment.piece, segment.pieces
            key = _bucket(one.key) if segment.is_dynamic else one.key
            if not (segment.is_dynamic or 0 <= key < segment.rows):
                return records.OUT_OF_RANGE, number
            while span > 1:
                piece += (pieces[piece + (span >> 1)].first <= key) * (span >> 1)
                span -= span >> 1
            at = pieces[piece].array
            one.piece, one.row, one.square = piece, sizes[at + IDS], sizes[at + SQUARES]
            sizes[at + IDS] += 1
            sizes[at + SQUARES] += segment.sends_squares & (one.seen > 1)
        for piece in range(segment.piece, segment.piece + segment.pieces):
            at = pieces[piece].array
            sizes[at + SIGHTINGS] = 4 * sizes[at + IDS] * segment.sends_sightings
            sizes[at + SUMS] = sizes[at + IDS] * segment.gradient_bytes
            sizes[at + SQUARES] *= segment.gradient_bytes
            sizes[at + IDS] *= 8 if segment.is_dynamic else 4
        start = ends[number]
    for number in range(len(frames)):
        frame = frames[number]
        totals[number] = lay_out(sizes, starts, frame.array, frame.arrays, frame.text_bytes)
    return 0, 0


@inner
def _sum_gradients(segment: Any, span: Any, work: Any, given: int, like: Any) -> None:
    """Adds each id's gradient to its `row`, and the square to its `square` if it has one."""
    (which, distinct, _), width, stride = work, segment.width, segment.stride
    for i in range(span[0], span[1]):
        one, address = distinct[which[i]], given + (i - span[0]) * stride
        prefetch_row(address + AHEAD * stride, segment.gradient_bytes)
        total, squares = floats(one.row, like), floats(one.square, like)
        for j in range(0, width, LANES):
            gradient = load(floats(address, like), j, width)
            store(total, j, width, load(total, j, width) + gradient)
            if one.square:
                store(squares, j, width, load(squares, j, width) + gradient * gradient)


@kernel
def pack(ends: Any, routes: Any, work: Any, layout: Any, bases: Any, given: Any, like: Any) -> None:
    """Fills the requests at the addresses `bases`, for the segments in the type of `like`.

    `given` has the address of each segment's gradients. Those of a repeated id are summed.
    """
    (segments, pieces, _), (_, distinct, lasts), (sizes, starts, _) = routes, work, layout
    for number in range(len(segments)):
        segment, size = segments[number], segments[number].gradient_bytes
        if segment.is_float64 != (size_of(like) == 8):
            continue
        for index in range(segment.piece, segment.piece + segment.pieces):
            at, base = pieces[index].array, bases[pieces[index].frame]
            copy(base + starts[at + QUOTA], pieces[index].quota, sizes[at + QUOTA])
            clear(base + starts[at + SUMS], sizes[at + SUMS])
            clear(base + starts[at + SQUARES], sizes[at + SQUARES])
        for each in range(lasts[number - 1] + 1 if number else 1, lasts[number] + 1):
            one = distinct[each]
            at, base = pieces[one.piece].array, bases[pieces[one.piece].frame]
            if segment.is_dynamic:
                int64s(base + starts[at + IDS])[one.row] = one.key
            else:
                uint32s(base + starts[at + IDS])[one.row] = one.key - pieces[one.piece].first
            if segment.sends_sightings:
                int32s(base + starts[at + SIGHTINGS])[one.row] = one.seen
            if size:
                one.row = base + starts[at + SUMS] + one.row * size
                one.square = base + starts[at + SQUARES] + one.square * size
                one.square *= segment.sends_squares & (one.seen > 1)
        if size:
            span = ends[number - 1] if number else 0, ends[number]
            _sum_gradients(segment, span, work, given[number], like)


@inner
def _share_capacity(segment: Any, pieces: Any, bases: Any, starts: Any) -> None:
    """Sets the quota of each part of a dynamic table, from the counts that all have replied with.

    While there is room, each may take all of it. Beyond the capacity, the fullest parts give way.
    """
    level, step, total = 0, 1 << 31, 0
    own = range(segment.piece, segment.piece + segment.pieces)
    for piece in own:
        total += _counts_of(pieces[piece], bases, starts)[0]
    spare = segment.rows - total
    if spare < 0:
        spare = segment.rows
        while step:  # to the highest level at which all the parts fit
            total = 0
            for piece in own:
                total += min(level + step, _counts_of(pieces[piece], bases, starts)[0])
            if total <= segment.rows:
                level, spare = level + step, segment.rows - total
            step //= 2
    for piece in own:
        counts, quota = _counts_of(pieces[piece], bases, starts), int64s(pieces[piece].quota)
        quota[0], quota[1] = counts[0] + spare * (step != 0), counts[1]
        if not step and counts[0] > level:
            quota[0], spare = level + (spare > 0), spare - 1


@inner
def _counts_of(piece: Any, bases: Any, starts: Any) -> Any:
    return int64s(bases[piece.frame] + starts[piece.reply + COUNTS])


@inner
def _are_as_asked(routes: Any, sizes: Any, replies: Any) -> bool:
    """Lays the replies out, and returns whether each array has the size that it should."""
    (segments, pieces, frames), (bases, expected, starts) = routes, replies
    for number in range(len(segments)):
        segment = segments[number]
        for index in range(segment.piece, segment.piece + segment.pieces):
            count = sizes[pieces[index].array + IDS] >> 2 + segment.is_dynamic
            expected[pieces[index].reply + ROWS] = count * segment.row_bytes
    for number in range(len(frames)):
        frame = frames[number]
        total, base = lay_out(expected, starts, frame.reply, frame.replies, 0), bases[number]
        if head_at(base).arrays != frame.replies or head_at(base).total != total:
            return False
        for n in range(frame.replies):
            if int64s(base + HEAD_BYTES)[n] != expected[frame.reply + n]:
                return False
    return True


@kernel
def spread(ends: Any, routes: Any, work: Any, sizes: Any, replies: Any, outputs: Any) -> bool:
    """Copies the rows of the replies to each segment's output, as often as its ids came.

    `replies` has their addresses, the sizes that do not depend on ids, and room for the starts. It
    returns `False`, and copies nothing, if they are not what the requests of `sizes` ask for.
    """
    (segments, pieces, _), (which, distinct, lasts), (bases, _, starts) = routes, work, replies
    if not _are_as_asked(routes, sizes, replies):
        return False
    for number in range(len(segments)):
        segment, start = segments[number], ends[number - 1] if number else 0
        size, stride, output = segment.row_bytes, segment.stride, outputs[number]
        for each in range(lasts[number - 1] + 1 if number else 1, lasts[number] + 1):
            one, piece = distinct[each], pieces[distinct[each].piece]
            one.row = bases[piece.frame] + starts[piece.reply + ROWS] + one.row * size
        for i in range(start, ends[number]):
            prefetch_row(output + AHEAD * stride, size)
            copy_row(output, distinct[which[i]].row, size)
            output += stride
        if segment.is_dynamic:
            _share_capacity(segment, pieces, bases, starts)
    return True
