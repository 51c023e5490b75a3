"""The record of which large values each worker has a copy of, and how much memory they take."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence


class CachedValue:
    """A large argument that is sent to a worker once and kept there for later calls.

    Attributes:
        size: Its bytes.
        holders: The workers whose `WorkerCacheState` contains it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: set[int] = set()


class WorkerCacheState:
    """The client's record of what one worker should have cached.

    The worker's runner sends and deletes copies until the server agrees with this record.

    Attributes:
        cached_values: The values, with the least recently used first.
        cached_bytes: The sum of their sizes.
        reserved_bytes: What the worker's running call needs besides them. Zero between calls.
    """

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self.cached_values: OrderedDict[CachedValue, None] = OrderedDict()
        self.cached_bytes = 0
        self.reserved_bytes: float = 0

    def add(self, cached_values: Collection[CachedValue], quota: float) -> None:
        """Adds `cached_values`, and drops others until all fit beside what is reserved."""
        for cached in cached_values:
            if cached not in self.cached_values:
                cached.holders.add(self._worker)
                self.cached_values[cached] = None
                self.cached_bytes += cached.size
            self.cached_values.move_to_end(cached)
        while self.cached_bytes + self.reserved_bytes > quota and len(self.cached_values) > len(
            cached_values
        ):
            self.drop([next(iter(self.cached_values))])

    def drop(self, cached_values: Iterable[CachedValue]) -> None:
        """Removes values, each of which must be in this cache."""
        for cached in cached_values:
            cached.holders.remove(self._worker)
            del self.cached_values[cached]
            self.cached_bytes -= cached.size


def holders_by_bytes(cached_values: Sequence[CachedValue], workers: int) -> list[list[int]]:
    """Groups the workers by how many bytes of `cached_values` they have, with the most first.

    `workers` is the number of workers. A value that all of them have favours none, and is ignored.
    """
    bytes_by_worker: Counter[int] = Counter()
    for cached in cached_values:
        if len(cached.holders) < workers:
            bytes_by_worker.update(dict.fromkeys(cached.holders, cached.size))
    groups: dict[int, list[int]] = {}
    for worker, size in bytes_by_worker.most_common():
        groups.setdefault(size, []).append(worker)
    return list(groups.values())
