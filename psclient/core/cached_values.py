"""Which large values each worker holds a copy of, and what that leaves of its memory."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence


class CachedValue:
    """A value that is sent to a worker once. The client keeps the original."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: set[int] = set()


class WorkerCacheState:
    """One worker's copies, the least recently used first. Its runner makes the server agree.

    Attributes:
        held: The bytes of the copies.
        reserved: The bytes that its running call needs besides them.
    """

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self.cached_values: OrderedDict[CachedValue, None] = OrderedDict()
        self.held = 0
        self.reserved: float = 0

    def take_in(self, cached_values: Collection[CachedValue], quota: float) -> None:
        """Adds `cached_values`, and evicts others until all fit beside what is reserved."""
        for cached in cached_values:
            if cached not in self.cached_values:
                cached.holders.add(self._worker)
                self.cached_values[cached] = None
                self.held += cached.size
            self.cached_values.move_to_end(cached)
        while self.held + self.reserved > quota and len(self.cached_values) > len(cached_values):
            self.drop([next(iter(self.cached_values))])

    def drop(self, cached_values: Iterable[CachedValue]) -> None:
        for cached in cached_values:
            cached.holders.remove(self._worker)
            del self.cached_values[cached]
            self.held -= cached.size


def nearest(cached_values: Sequence[CachedValue], workers: int) -> list[list[int]]:
    """The holders of `cached_values`, in groups by bytes held, most first.

    What all of the `workers` hold decides nothing, and is left out.
    """
    held: Counter[int] = Counter()
    for cached in cached_values:
        if len(cached.holders) < workers:
            held.update(dict.fromkeys(cached.holders, cached.size))
    groups: dict[int, list[int]] = {}
    for worker, size in held.most_common():
        groups.setdefault(size, []).append(worker)
    return list(groups.values())
