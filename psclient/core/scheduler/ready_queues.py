"""The closures that are ready to run, and which of them a worker gets next."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from psclient.core.cached_values import CachedValue, WorkerCacheState, holders_by_bytes
from psclient.core.closure import Closure, ClosureHeap
from psclient.core.placement import (
    NO_RESOURCES,
    DeclaredWorkers,
    EligibleResources,
    ResourceAmounts,
)
from psclient.core.scheduler.fusion import FusionBudget, Streak

OVERDUE_TICKS = 4
"""Once closures have waited so many ticks for a preferred worker, other workers may take them."""


class ReadyQueues:
    """Holds the closures that are ready to run, and picks the next call for a worker.

    Each closure is in exactly one heap, so no operation looks at all closures or all workers:

    - A worker's *pinned* heap has the closures that no other worker may run.
    - Its *preferred* heap has those that prefer it, or whose cached values it has. A preferred heap
      that stays non-empty for `OVERDUE_TICKS` is *overdue*, and other workers may take from it.
    - A *shared* heap has the closures that one set of workers may run. Most are in the heap of all.

    Attributes:
        declared: The workers that closures may wait for, whether or not they are up.
        attached: The workers that are taking calls now, with the cache of each.
        to_wake: The workers that may be asleep although there is a closure for them alone.
        streak: The closures that have just finished, which let a worker exceed its share.
    """

    def __init__(self) -> None:
        self.declared = DeclaredWorkers()
        self.attached: dict[int, WorkerCacheState] = {}
        self.to_wake: set[int] = set()
        self.streak = Streak()
        self.clear()

    def __len__(self) -> int:
        return self._count

    def clear(self) -> None:
        """Empties every heap. It keeps the workers."""
        self._shared: dict[EligibleResources, ClosureHeap] = {}
        self._pinned: dict[int, ClosureHeap] = {}
        self._preferred: dict[int, ClosureHeap] = {}  # none of these is empty
        self._ticks: dict[int, int] = {}  # for how many ticks each of those has existed
        self._overdue: dict[int, ClosureHeap] = {}  # the old ones, with the most urgent first
        self._count = 0

    def worker_resources(self, worker: int) -> ResourceAmounts:
        return self.declared.resources.get(worker, NO_RESOURCES)

    # Workers.

    def attach(self, worker: int) -> None:
        self.attached.setdefault(worker, WorkerCacheState(worker))

    def detach(self, worker: int) -> list[Closure]:
        """Forgets a worker and its cache. Returns the closures that preferred it."""
        if cache := self.attached.pop(worker, None):
            cache.drop(list(cache.cached_values))
        return list(self._preferred.get(worker, ()))

    def waiting_for(self, worker: int) -> list[Closure]:
        """Returns the closures that are pinned to `worker` or prefer it."""
        return [*self._pinned.get(worker, ()), *self._preferred.get(worker, ())]

    def store(self, cached_values: Collection[CachedValue], worker: int) -> None:
        """Adds values to the worker's cache, if it is attached, and drops what no longer fits."""
        if worker in self.attached:
            self.attached[worker].add(cached_values, self.worker_resources(worker).quota)

    def tick(self) -> None:
        """Ages the preferred heaps by one tick, and marks the old ones as overdue."""
        for worker, heap in self._preferred.items():
            self._ticks[worker] = self._ticks.get(worker, 0) + 1
            if self._ticks[worker] >= OVERDUE_TICKS:
                self._overdue[worker] = heap
        self._overdue = dict(sorted(self._overdue.items(), key=lambda item: item[1].first()))

    # Closures.

    def add(self, closure: Closure) -> None:
        """Puts a closure in its heap, or raises `NoMatchingWorkerError` and changes nothing."""
        eligible = self.declared.eligible_resources(closure.placement, closure.memory)
        worker = closure.placement.worker
        closure.preferred_worker = None
        if worker is not None:
            heap = _heap_in(self._pinned, worker)
            self.to_wake.add(worker)
        elif (preferred := self._choose_preferred_worker(closure, eligible)) is not None:
            closure.preferred_worker = preferred
            heap = _heap_in(self._preferred, preferred)
            self.to_wake.add(preferred)
        else:
            heap = _heap_in(self._shared, eligible)
        heap.add(closure)
        self._count += 1

    def remove(self, closure: Closure) -> None:
        """Takes a closure out of its heap, if it is in one."""
        if heap := closure.heap:
            heap.remove(closure)
            self._count -= 1
            if closure.preferred_worker is not None and not heap.count:
                for by_worker in (self._preferred, self._ticks, self._overdue):
                    by_worker.pop(closure.preferred_worker, None)

    def has_work_for(self, worker: int) -> bool:
        return any(self._own_heaps(worker)) or self.has_shared_work_for(
            self.worker_resources(worker)
        )

    def has_shared_work_for(self, resources: ResourceAmounts) -> bool:
        """Returns whether there is a closure that any worker with these resources may take."""
        return any(self._shared_heaps(resources)) or any(self._overdue_heaps(resources))

    def take(self, worker: int, most: int) -> list[Closure]:
        """Removes the worker's next closure, and those after it that may join its call.

        The call has at most `most` closures, and no more than this worker's even share of the
        ready ones, unless the `streak` allows more.
        """
        resources = self.worker_resources(worker)
        heaps = [*self._own_heaps(worker), *self._shared_heaps(resources)]
        overdue = next(self._overdue_heaps(resources), None)
        if overdue and all(overdue.first()[0] < heap.first()[0] for heap in heaps):
            heaps = [overdue]  # the worker has nothing else to do, or nothing as urgent
        first = min(map(ClosureHeap.first, heaps))[2]
        share = max(self._count // len(self.attached), self.streak.least_share(first))
        call, budget = [first], FusionBudget(first, min(share, most), resources.quota)
        self.remove(first)
        while entries := [heap.first() for heap in heaps if heap.count]:
            if not budget.try_add(closure := min(entries)[2]):
                break
            self.remove(closure)
            call.append(closure)
        cache, shared = self.attached[worker], sum(cached.size for cached in first.cached_values)
        cache.reserved_bytes = max(first.memory - shared, sum(each.size for each in call))
        cache.add(first.cached_values, resources.quota)
        return call

    def _choose_preferred_worker(self, closure: Closure, eligible: EligibleResources) -> int | None:
        """Returns the worker that it asks for, or else one with the most of its cached values."""

        def suits(worker: int) -> bool:
            return worker in self.attached and (
                eligible is None or self.worker_resources(worker) in eligible
            )

        def load(worker: int) -> tuple[int, int]:
            return self._preferred[worker].count if worker in self._preferred else 0, worker

        prefer = closure.placement.prefer
        if prefer is not None and suits(prefer):
            return prefer
        if not closure.cached_values:
            return None
        for holders in holders_by_bytes(closure.cached_values, len(self.attached)):
            if candidates := [*filter(suits, holders)]:
                return min(candidates, key=load)
        return None

    def _own_heaps(self, worker: int) -> list[ClosureHeap]:
        heaps = self._pinned.get(worker), self._preferred.get(worker)
        return [heap for heap in heaps if heap and heap.count]

    def _shared_heaps(self, resources: ResourceAmounts) -> list[ClosureHeap]:
        shared = self._shared.items()
        return [
            heap
            for eligible, heap in shared
            if heap.count and (not eligible or resources in eligible)
        ]

    def _overdue_heaps(self, resources: ResourceAmounts) -> Iterator[ClosureHeap]:
        for heap in self._overdue.values():
            first = heap.first()[2]
            if not resources.lacks(first.placement.needs, first.memory):
                yield heap


def _heap_in(heaps: dict, key: object) -> ClosureHeap:
    return heaps.get(key) or heaps.setdefault(key, ClosureHeap())
