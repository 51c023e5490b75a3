"""A priority queue of closures, from which any closure can be removed quickly."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from psclient.core.closure import Closure, HeapEntry


class ClosureHeap:
    """Orders closures by priority, and then by arrival. One that comes back keeps its place.

    Removing a closure leaves its entry in the list until it reaches the top or the list is
    compacted. An entry is valid only while it is its closure's `heap_entry`. The top one always is.

    Attributes:
        count: How many closures it has, which is the number of valid entries.
    """

    __slots__ = ("_entries", "count")

    def __init__(self) -> None:
        self._entries: list[HeapEntry] = []
        self.count = 0

    def __iter__(self) -> Iterator[Closure]:
        return iter([entry[2] for entry in self._entries if entry[2].heap_entry is entry])

    def add(self, closure: Closure) -> None:
        closure.heap, closure.heap_entry = self, (-closure.priority, closure.number, closure)
        heapq.heappush(self._entries, closure.heap_entry)
        self.count += 1

    def first(self) -> HeapEntry:
        """Returns the entry of the next closure. The heap must not be empty."""
        return self._entries[0]

    def remove(self, closure: Closure) -> None:
        closure.heap = closure.heap_entry = None
        self.count -= 1
        entries = self._entries
        if len(entries) > 2 * self.count:
            entries[:] = [entry for entry in entries if entry[2].heap_entry is entry]
            heapq.heapify(entries)
        while entries and entries[0][2].heap_entry is not entries[0]:
            heapq.heappop(entries)
