"""A caller's side of a step: each id goes to its part once, and each row comes back once.

The ids of all accesses are one vector, in which `ends` says where each *segment* ends. `work` has
a row for each of the names below. The first is by id, and the others are by distinct id.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from psclient.store import records
from psclient.store.kernels.native import (
    copy,
    floats,
    inner,
    int32s,
    int64s,
    kernel,
    mix,
    size_of,
    uint32s,
)
from psclient.store.records import COUNTS, IDS, QUOTA, ROWS, SIGHTINGS, SQUARES, SUMS
from psclient.store.specs import BUCKET_BITS

# Which distinct id it is; where that first came; its piece; its number within that; how often it
# came; and its number among the piece's repeated ids.
_DISTINCT, _FIRST, _PIECE, _RANK, _SEEN, _REPEAT = range(6)
WORK_ROWS = 6


@inner
def _bucket(key: int) -> np.int64:
    return np.int64(mix(key) >> np.uint64(64 - BUCKET_BITS))


@kernel
def buckets(ids: Any, found: Any) -> None:
    """Writes the bucket of each id to `found`."""
    for i in range(len(ids)):
        found[i] = _bucket(ids[i])


@kernel
def route(
    ids: Any, ends: Any, segments: Any, pieces: Any, cells: Any, work: Any, sizes: Any
) -> tuple[int, int]:
    """Finds the distinct ids of each piece, and sets the `sizes` of its arrays in the requests.

    `cells` is zeros, a power of two of them and twice as many as any segment has ids. It returns
    what is wrong, if anything, and the place of that id or the number of that segment.
    """
    start = distinct = 0
    for number in range(len(segments)):
        segment, earlier, mask = segments[number], distinct, 1
        while mask < 2 * (ends[number] - start):
            mask *= 2
        mask -= 1
        for i in range(start, ends[number]):
            key = ids[i]
            cell = (key * -0x61C8864680B583EB >> 32) & mask
            while cells[cell] > earlier and ids[work[_FIRST, cells[cell] - 1]] != key:
                cell = (cell + 1) & mask
            if cells[cell] <= earlier:  # it is empty, or is from an earlier segment
                work[_FIRST, distinct], work[_SEEN, distinct] = i, 0
                cells[cell] = distinct = distinct + 1
            work[_DISTINCT, i] = cells[cell] - 1
            work[_SEEN, cells[cell] - 1] += 1
        if segment.admits and distinct - earlier > segment.rows:
            return records.TOO_MANY_IDS, number
        for each in range(earlier, distinct):
            key, piece, span = ids[work[_FIRST, each]], segment.piece, segment.pieces
            if segment.is_dynamic:
                key = _bucket(key)
            elif not 0 <= key < segment.rows:
                return records.OUT_OF_RANGE, int(work[_FIRST, each])
            while span > 1:
                piece += (pieces[piece + span // 2].first <= key) * (span // 2)
                span -= span // 2
            at = pieces[piece].array
            work[_PIECE, each], work[_RANK, each] = piece, sizes[at + IDS]
            work[_REPEAT, each] = sizes[at + SQUARES]
            sizes[at + IDS] += 1
            sizes[at + SQUARES] += segment.sends_squares & (work[_SEEN, each] > 1)
        for piece in range(segment.piece, segment.piece + segment.pieces):
            at = pieces[piece].array
            sizes[at + SIGHTINGS] = 4 * sizes[at + IDS] * segment.sends_sightings
            sizes[at + SUMS] = sizes[at + IDS] * segment.gradient_bytes
            sizes[at + SQUARES] *= segment.gradient_bytes
            sizes[at + IDS] *= 8 if segment.is_dynamic else 4
        start = ends[number]
    return 0, 0


@kernel
def pack(
    ids: Any, ends: Any, segments: Any, pieces: Any, work: Any, arrays: Any, given: Any, like: Any
) -> None:
    """Fills the requests' `arrays`, for the segments that work in the type of `like`.

    `given` has the address of each segment's gradients. Those of a repeated id are summed.
    """
    for number in range(len(segments)):
        segment, start = segments[number], ends[number - 1] if number else 0
        if segment.is_float64 != (size_of(like) == 8):
            continue
        width, size = segment.width, segment.gradient_bytes
        for piece in range(segment.piece, segment.piece + segment.pieces * segment.is_dynamic):
            copy(arrays[pieces[piece].array + QUOTA], pieces[piece].quota, 16)
        for i in range(start, ends[number]):
            each = work[_DISTINCT, i]
            at, rank = pieces[work[_PIECE, each]].array, np.int64(work[_RANK, each])
            is_first = work[_FIRST, each] == i
            if is_first:
                if segment.is_dynamic:
                    int64s(arrays[at + IDS])[rank] = ids[i]
                else:
                    uint32s(arrays[at + IDS])[rank] = ids[i] - pieces[work[_PIECE, each]].first
                if segment.sends_sightings:
                    int32s(arrays[at + SIGHTINGS])[rank] = work[_SEEN, each]
            if not size:
                continue
            gradient = floats(given[number] + (i - start) * size, like)
            total = floats(arrays[at + SUMS] + rank * size, like)
            for j in range(width):
                total[j] = gradient[j] if is_first else total[j] + gradient[j]
            if segment.sends_squares and work[_SEEN, each] > 1:
                total = floats(arrays[at + SQUARES] + work[_REPEAT, each] * size, like)
                for j in range(width):
                    square = gradient[j] * gradient[j]
                    total[j] = square if is_first else total[j] + square


@inner
def _share_capacity(segment: Any, pieces: Any, replies: Any) -> None:
    """Sets the quota of each part of a dynamic table, from the counts that all have replied with.

    While there is room, each may take all of it. Beyond the capacity, the fullest parts give way.
    """
    level, step, total = 0, 1 << 31, 0
    own = range(segment.piece, segment.piece + segment.pieces)
    for piece in own:
        total += int64s(replies[pieces[piece].reply + COUNTS])[0]
    spare = segment.rows - total
    if spare < 0:
        spare = segment.rows
        while step:  # to the highest level at which all the parts fit
            total = 0
            for piece in own:
                total += min(level + step, int64s(replies[pieces[piece].reply + COUNTS])[0])
            if total <= segment.rows:
                level, spare = level + step, segment.rows - total
            step //= 2
    for piece in own:
        counts, quota = int64s(replies[pieces[piece].reply + COUNTS]), int64s(pieces[piece].quota)
        quota[0], quota[1] = counts[0] + spare * (step != 0), counts[1]
        if not step and counts[0] > level:
            quota[0], spare = level + (spare > 0), spare - 1


@kernel
def spread(ends: Any, segments: Any, pieces: Any, work: Any, replies: Any, outputs: Any) -> None:
    """Copies the rows of the `replies` to each segment's output, as often as its ids came."""
    for number in range(len(segments)):
        segment, start = segments[number], ends[number - 1] if number else 0
        size, output = segment.row_bytes, outputs[number]
        for i in range(start, ends[number]):
            each = work[_DISTINCT, i]
            rows = replies[pieces[work[_PIECE, each]].reply + ROWS]
            copy(output + (i - start) * size, rows + work[_RANK, each] * size, size)
        if segment.is_dynamic:
            _share_capacity(segment, pieces, replies)
