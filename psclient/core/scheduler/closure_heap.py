"""A priority queue of closures, from which any can be removed at once."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psclient.core.closure import Closure

Ticket = tuple[float, int, "Closure"]


class ClosureHeap:
    """Higher priority first, then first in, first out. One that comes back takes its old place."""

    __slots__ = ("_heap", "count")

    def __init__(self) -> None:
        self._heap: list[Ticket] = []  # a ticket that its closure no longer holds is void
        self.count = 0

    def __iter__(self) -> Iterator[Closure]:
        return iter([ticket[2] for ticket in self._heap if ticket[2].ticket is ticket])

    def add(self, closure: Closure) -> None:
        closure.line, closure.ticket = self, (-closure.priority, closure.number, closure)
        heapq.heappush(self._heap, closure.ticket)
        self.count += 1

    def first(self) -> Ticket:
        """It must not be empty."""
        return self._heap[0]

    def remove(self, closure: Closure) -> None:
        closure.line = closure.ticket = None
        self.count -= 1
        heap = self._heap
        if len(heap) > 2 * self.count:
            heap[:] = [ticket for ticket in heap if ticket[2].ticket is ticket]
            heapq.heapify(heap)
        while heap and heap[0][2].ticket is not heap[0]:
            heapq.heappop(heap)
