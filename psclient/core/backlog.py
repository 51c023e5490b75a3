"""The closures that are ready to run, and the order in which workers get them."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable

from psclient.core.closure import Closure
from psclient.core.fusion import Allowance

_Line = list[tuple[int, Closure]]  # a heap


class Backlog:
    """First in, first out. A closure that comes back takes its old place.

    All workers share one line, and each has one of its own for the closures that prefer it.
    """

    def __init__(self) -> None:
        self._shared: _Line = []
        self._own: dict[int | None, _Line] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def workers(self) -> Collection[int | None]:
        return self._own.keys()

    @property
    def reserved(self) -> int:
        """How many closures wait for one worker in particular."""
        return self._count - len(self._shared)

    def attach(self, worker: int) -> None:
        self._own.setdefault(worker, [])

    def detach(self, worker: int) -> None:
        for entry in self._own.pop(worker, ()):
            heapq.heappush(self._shared, entry)

    def add(self, closure: Closure) -> None:
        heapq.heappush(self._own.get(closure.prefer, self._shared), (closure.number, closure))
        self._count += 1

    def available_to(self, worker: int | None) -> int:
        return len(self._shared) + len(self._own.get(worker, ()))

    def take(self, worker: int | None, share: int) -> list[Closure]:
        """Removes the worker's next closure, and as many behind it as may join its call."""
        line = min(filter(None, (self._shared, self._own.get(worker))), key=lambda line: line[0])
        call = [heapq.heappop(line)[1]]
        allowance = Allowance(call[0], share)
        while line and allowance.admit(line[0][1]):
            call.append(heapq.heappop(line)[1])
        self._count -= len(call)
        return call

    def refill(self, closures: Iterable[Closure]) -> None:
        """Holds exactly `closures` from now on."""
        self._shared, self._own, self._count = [], {worker: [] for worker in self._own}, 0
        for closure in closures:
            self.add(closure)
