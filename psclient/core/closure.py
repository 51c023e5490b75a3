"""The closure, which is one scheduled piece of work, its phases, and the heap that it waits in."""

from __future__ import annotations

import enum
import heapq
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from psclient.core.cached_values import CachedValue
from psclient.core.outcome import Failure, Outcome
from psclient.core.placement import ANYWHERE, Placement


class Phase(enum.Enum):
    """Where a closure is in its life. It moves down this list, or from inflight back to queued."""

    NEW = enum.auto()  # not yet put in a queue
    WAITING = enum.auto()  # waiting for the closures that make its arguments
    QUEUED = enum.auto()  # ready to run, and waiting for a worker
    INFLIGHT = enum.auto()  # part of a call that has not been reported yet
    SETTLED = enum.auto()  # it has its result or its error, and the scheduler has let it go


HeapEntry = tuple[float, int, "Closure"]
"""A closure in a heap, after its sort key: its negated priority and its number."""


@dataclass
class FunctionStats:
    """The measured cost of one closure of a function, from which calls are sized.

    Attributes:
        seconds: The mean time of a closure in the latest call. `None` until one has finished.
        result_bytes: The mean size of a result in that call.
        name: The function's name, for the journal and for errors.
        call_scale: How many times the usual seconds and bytes its calls may have. It is above 1
            for a function whose calls are costly to start and to end.
    """

    seconds: float | None = None
    result_bytes: int = 0
    name: str = ""
    call_scale: int = 1


@dataclass(eq=False, slots=True)
class Closure(Outcome):
    """One scheduled piece of work, with its state in the scheduler and its outcome.

    When it settles, it drops `work`, `inputs`, `fusion_key`, `cached_values` and `late_size`, so
    that a result which the user keeps does not keep the arguments alive.

    Args:
        work: What to run. Only the runner looks inside.
        inputs: Closures whose results it needs. It takes no worker until they have settled.
        stats: The cost of its function. All closures of one function share this object.
        fusion_key: Closures with equal keys may share a remote call. With `None` it runs alone.
        size: The bytes of its arguments, apart from `cached_values` and `late_size`.
        cached_values: Its arguments that workers keep. Equal fusion keys imply the same ones.
        late_size: Returns the bytes that are known only when its inputs have settled.
        priority: A closure with a higher priority is dispatched first.
        placement: Which workers may run it.
        timeout: The seconds that an attempt may take.

    Attributes:
        phase: Where it is in its life. A closure that is cancelled or times out while it runs may
            be `settled` already, yet it stays `INFLIGHT` until its call is reported.
        number: Its place in the order of arrival. It is -1 until the closure is put in a queue.
        queued_at: The `time.perf_counter` at which it was put, or last came back from a call.
        unsettled_inputs: How many inputs it still waits for. It is `WAITING` until this is zero.
        dependants: The closures that wait for its result. `None` if none, and once it has settled.
        attempts: How often it has been dispatched, less the calls that ended before its turn.
        workers_lost: How many workers were lost while it was inflight, since it last made progress.
        heap: The heap that it waits in. It is set only while the closure is `QUEUED`.
        heap_entry: Its one valid entry in that heap. It is set and cleared with `heap`.
        preferred_worker: The worker that it waits for by choice, because of `placement.prefer` or
            because that worker has its cached values. It is chosen each time it is queued.
        worker: The worker of its latest dispatch. `None` before that, and if it never started.
        pending_failure: Set when it is cancelled or times out while inflight. It ends with this
            failure unless its call reports a result or an error for it first.
    """

    work: Any = None
    inputs: Sequence[Closure] = ()
    stats: FunctionStats = field(default_factory=FunctionStats)
    fusion_key: Hashable | None = None
    size: int = 0
    cached_values: Sequence[CachedValue] = ()
    late_size: Callable[[], int] | None = None
    priority: float = 0
    placement: Placement = ANYWHERE
    timeout: float | None = None

    # The queue sets the rest, as the class's docstring describes.
    phase: Phase = Phase.NEW
    number: int = -1
    queued_at: float = 0.0
    unsettled_inputs: int = 0
    dependants: list[Closure] | None = None
    attempts: int = 0
    workers_lost: int = 0
    heap: ClosureHeap | None = None
    heap_entry: HeapEntry | None = None
    preferred_worker: int | None = None
    worker: int | None = None
    pending_failure: Failure | None = None

    def __post_init__(self) -> None:
        Outcome.__init__(self)  # a bare `super()` fails in a dataclass with slots

    def __repr__(self) -> str:
        words = ["Closure"]
        if self.number >= 0:
            words.append(f"#{self.number}")
        if self.stats.name:
            words.append(repr(self.stats.name))
        words.append(self.phase.name.lower())
        if self.worker is not None:
            words.append(f"worker={self.worker}")
        if self.attempts:
            words.append(f"attempts={self.attempts}")
        if failure := self.failure or self.pending_failure:
            label = "failure" if self.failure else "pending_failure"
            words.append(f"{label}={type(failure.error).__name__}")
        return f"<{' '.join(words)}>"

    @property
    def memory(self) -> float:
        """The bytes that a worker must have for it."""
        cached_bytes = (
            sum(cached.size for cached in self.cached_values) if self.cached_values else 0
        )
        return max(self.size + cached_bytes, self.placement.needs.memory or 0)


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
