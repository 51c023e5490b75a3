"""Deciding how to split a new variable and where to put its parts. It is plain arithmetic.

Variables are placed one by one as the program makes them, with no knowledge of those to come. So
each decision leaves the ps tasks even. A slot goes beside its variable, which keeps them even.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psclient.store.specs import BUCKET_BITS

_MIB = 1 << 20
_SMALLEST_SPLIT = _MIB  # a smaller variable stays whole
_SMALLEST_PART = 64 << 10
_SMALLEST_DYNAMIC_PART = 1024  # rows. Ids would spread too unevenly over smaller parts.
_TOLERANCE = 0.05  # the gap between the fullest and the emptiest ps, as a share of the mean
_WHOLE_TOLERANCE = 0.02  # how much of that may be spent on evening out the numbers of parts
# Reading or assigning a part copies it, so a part is kept to a quarter of a ps's bytes. It may
# always have the first of these sizes, and never more than the second, so that it fits a message.
_PART_LIMITS = 256 * _MIB, 1024 * _MIB


class Load(NamedTuple):
    """The bytes and the number of variable parts on one ps task."""

    bytes: int = 0
    parts: int = 0


def part_rows(rows: int, parts: int) -> list[int]:
    """Returns the rows of each part under TensorFlow's "div" split: the first have one more."""
    each, extra = divmod(rows, parts)
    return [each + (number < extra) for number in range(parts)]


def plan(rows: int, row_bytes: int, loads: Sequence[Load]) -> list[int]:
    """Returns the index of the ps task for each part of a new variable.

    It makes the fewest parts that leave the tasks even, or as even as they can be made.
    """
    size = rows * row_bytes
    mean = (sum(load.bytes for load in loads) + size) / len(loads)
    largest_part = int(min(max(mean / 4, _PART_LIMITS[0]), _PART_LIMITS[1]))
    fewest = max(1, -(-rows // max(1, largest_part // max(1, row_bytes))))
    most = min(fewest + len(loads) - 1, rows, size // _SMALLEST_PART)
    counts = range(fewest, max(fewest, most if size >= _SMALLEST_SPLIT else 1) + 1)
    options = [_spread([n * row_bytes for n in part_rows(rows, c)], loads) for c in counts]
    allowed = max(_TOLERANCE * mean, min(gap for _, gap in options) + _SMALLEST_PART)
    tasks = next(tasks for tasks, gap in options if gap <= allowed)
    return tasks if len(tasks) > 1 else [_task_for_whole(size, loads, _WHOLE_TOLERANCE * mean)]


def room_for(capacity: int, buckets: int) -> int:
    """Returns how many rows a part of a dynamic table needs, given how many buckets it has.

    Ids spread by chance, so it has room for eight standard deviations more than its share.
    """
    share = capacity * buckets >> BUCKET_BITS
    return min(capacity, share + 8 * math.isqrt(share) + 64)


def plan_buckets(capacity: int, loads: Sequence[Load]) -> tuple[list[int], list[int]]:
    """Returns the ps task of each part of a dynamic table, and how many buckets that part has."""
    count = max(1, min(capacity // _SMALLEST_DYNAMIC_PART, len(loads)))
    emptiest = sorted(range(len(loads)), key=loads.__getitem__)[:count]
    return sorted(emptiest), part_rows(1 << BUCKET_BITS, count)


def parts_of_ids(ids: np.ndarray, buckets: Sequence[int]) -> np.ndarray:
    """Returns the position of each id's part, in a dynamic table whose parts have these buckets."""
    found = buckets_of(ids) if len(buckets) > 1 else np.zeros(len(ids), np.int64)
    return np.cumsum(buckets).searchsorted(found, "right")


def buckets_of(ids: np.ndarray) -> np.ndarray:
    from psclient.store.kernels import routing

    routing.buckets(np.array(ids, np.int64), found := np.zeros(len(ids), np.int64))
    return found


def in_turn(count: int, loads: Sequence[Load]) -> list[int]:
    """Returns the ps task for each of so many parts: one after another, from the emptiest."""
    first = min(range(len(loads)), key=loads.__getitem__)
    return [(first + number) % len(loads) for number in range(count)]


def crowded_task(loads: Sequence[Load]) -> int | None:
    """Returns the index of a ps task that holds most of the bytes and far more than its share."""
    total = sum(load.bytes for load in loads)
    limit = total * max(0.5, 1.5 / len(loads))
    return next((task for task, load in enumerate(loads) if load.bytes > limit), None)


def _spread(sizes: Sequence[int], loads: Sequence[Load]) -> tuple[list[int], int]:
    """Gives each part to the emptiest task. Returns the tasks, and the gap that is left."""
    held, tasks = [load.bytes for load in loads], []
    for size in sizes:
        tasks.append(held.index(min(held)))
        held[tasks[-1]] += size
    return tasks, max(held) - min(held)


def _task_for_whole(size: int, loads: Sequence[Load], slack: float) -> int:
    """Returns the task with the fewest parts among those that have room, or else the emptiest.

    Each part costs its task some ops in every step, however small it is.
    """
    emptiest = min(range(len(loads)), key=loads.__getitem__)
    limit = loads[emptiest].bytes + slack
    roomy = [task for task, load in enumerate(loads) if load.bytes + size <= limit]
    return min(roomy, key=lambda task: loads[task].parts, default=emptiest)
