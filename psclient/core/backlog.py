"""The closures that are ready to run, and the order in which workers get them."""

from __future__ import annotations

import heapq

from psclient.core.closure import Closure
from psclient.core.fusion import Allowance


class Backlog:
    """First in, first out. A closure that comes back takes its old place."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, Closure]] = []

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, closure: Closure) -> None:
        heapq.heappush(self._heap, (closure.number, closure))

    def take(self, share: int) -> list[Closure]:
        """Removes the next closure, and as many of those behind it as may join its call."""
        call = [heapq.heappop(self._heap)[1]]
        allowance = Allowance(call[0], share)
        while self._heap and allowance.admit(self._heap[0][1]):
            call.append(heapq.heappop(self._heap)[1])
        return call

    def clear(self) -> None:
        self._heap.clear()
