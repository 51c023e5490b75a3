"""The closures' errors, counted by kind, so that one which repeats does not hide the others."""

from __future__ import annotations

import re
import threading
from typing import NamedTuple

_GROUPS_KEPT = 100
_NUMBER = re.compile(r"\d+")


class ErrorGroup(NamedTuple):
    """Errors of one function whose messages differ at most in their numbers.

    Attributes:
        text: The first of those messages.
        first: When that came, by `time.perf_counter`.
        last: When the latest came.
    """

    text: str
    errors: int
    workers: frozenset[int]
    first: float
    last: float


class ErrorGroups:
    """Keeps the groups that had an error most recently. Any thread may use it.

    Attributes:
        total: How many errors there have been, including those of groups that are no longer kept.
    """

    def __init__(self) -> None:
        self.total = 0
        self._groups: dict[tuple[str, str], ErrorGroup] = {}  # the most recent last
        self._lock = threading.Lock()  # no other is taken under it

    def add(self, function: str, text: str, worker: int | None, now: float) -> None:
        key = function, _NUMBER.sub("0", text)
        with self._lock:
            old = self._groups.pop(key, None) or ErrorGroup(text, 0, frozenset(), now, now)
            workers = old.workers if worker is None else old.workers | {worker}
            self._groups[key] = old._replace(errors=old.errors + 1, workers=workers, last=now)
            self.total += 1
            if len(self._groups) > _GROUPS_KEPT:
                del self._groups[next(iter(self._groups))]

    def latest(self, count: int) -> list[ErrorGroup]:
        """Returns up to `count` groups, the one with the most recent error first."""
        with self._lock:
            return list(self._groups.values())[::-1][:count]
