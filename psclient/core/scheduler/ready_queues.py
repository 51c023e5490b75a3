"""The closures that are ready to run, and which of them a worker gets next."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from psclient.core.cached_values import CachedValue, WorkerCacheState, nearest
from psclient.core.closure import Closure
from psclient.core.placement import NOTHING, Kinds, ResourceAmounts, Roster
from psclient.core.scheduler.closure_heap import ClosureHeap
from psclient.core.scheduler.fusion import FusionBudget

PATIENCE_TICKS = 4
"""After a worker has been behind for so many ticks, others may take what merely prefers it."""


class ReadyQueues:
    """Each closure stands in one line, so no operation looks at all closures or all workers.

    A worker has a line for the closures that are *pinned* to it, and one for those whose *home* it
    is, by preference or because it holds their data. The other lines are shared, each by the kinds
    of worker that can run its closures.

    Attributes:
        workers: Those that are taking calls now, with what each holds.
        called: Workers that may not know yet that there is something for them alone.
    """

    def __init__(self) -> None:
        self.roster = Roster()
        self.workers: dict[int, WorkerCacheState] = {}
        self.called: set[int] = set()
        self.clear()

    def __len__(self) -> int:
        return self._count

    def clear(self) -> None:
        self._shared: dict[Kinds, ClosureHeap] = {}
        self._pinned: dict[int | None, ClosureHeap] = {}
        self._at_home: dict[int | None, ClosureHeap] = {}  # none is empty
        self._ticks: dict[int | None, int] = {}  # for how long each of those has existed
        self._overdue: dict[int | None, ClosureHeap] = {}  # the most urgent first
        self._count = 0

    def kind_of(self, worker: int | None) -> ResourceAmounts:
        return NOTHING if worker is None else self.roster.members.get(worker, NOTHING)

    # Workers.

    def attach(self, worker: int) -> None:
        self.workers.setdefault(worker, WorkerCacheState(worker))

    def detach(self, worker: int) -> list[Closure]:
        """Forgets what the worker holds. Returns the closures that need another home."""
        if holdings := self.workers.pop(worker, None):
            holdings.drop(list(holdings.cached_values))
        return list(self._at_home.get(worker, ()))

    def waiting_for(self, worker: int) -> list[Closure]:
        return [*self._pinned.get(worker, ()), *self._at_home.get(worker, ())]

    def store(self, cached_values: Collection[CachedValue], worker: int) -> None:
        if worker in self.workers:
            self.workers[worker].take_in(cached_values, self.kind_of(worker).quota)

    def tick(self) -> None:
        for worker, line in self._at_home.items():
            self._ticks[worker] = self._ticks.get(worker, 0) + 1
            if self._ticks[worker] >= PATIENCE_TICKS:
                self._overdue[worker] = line
        self._overdue = dict(sorted(self._overdue.items(), key=lambda item: item[1].first()))

    # Closures.

    def add(self, closure: Closure) -> None:
        """Raises `NoMatchingWorkerError`, and changes nothing, if no worker could ever run it."""
        kinds = self.roster.kinds_for(closure.placement, closure.memory)
        worker = closure.placement.worker
        closure.home = self._home_for(closure, kinds) if worker is None else None
        if worker is not None:
            line = _line_in(self._pinned, worker)
            self.called.add(worker)
        elif closure.home is not None:
            line = _line_in(self._at_home, closure.home)
            self.called.add(closure.home)
        else:
            line = _line_in(self._shared, kinds)
        line.add(closure)
        self._count += 1

    def remove(self, closure: Closure) -> None:
        """Does nothing if it is in no line."""
        if line := closure.line:
            line.remove(closure)
            self._count -= 1
            if closure.home is not None and not line.count:
                for by_worker in (self._at_home, self._ticks, self._overdue):
                    by_worker.pop(closure.home, None)

    def has_work_for(self, worker: int | None) -> bool:
        return any(self._own_lines(worker)) or self.is_open_to(self.kind_of(worker))

    def is_open_to(self, kind: ResourceAmounts) -> bool:
        """Whether there is a closure that any worker of this kind may take."""
        return any(self._shared_lines(kind)) or any(self._overdue_lines(kind))

    def take(self, worker: int | None, share: int) -> list[Closure]:
        """Removes the worker's next closure, and as many behind it as may join its call."""
        kind = self.kind_of(worker)
        lines = [*self._own_lines(worker), *self._shared_lines(kind)]
        overdue = next(self._overdue_lines(kind), None)
        if overdue and all(overdue.first()[0] < line.first()[0] for line in lines):
            lines = [overdue]  # it has nothing else to do, or nothing as urgent
        first = min(map(ClosureHeap.first, lines))[2]
        call, allowance = [first], FusionBudget(first, share, kind.quota)
        self.remove(first)
        while tickets := [line.first() for line in lines if line.count]:
            if not allowance.admit(closure := min(tickets)[2]):
                break
            self.remove(closure)
            call.append(closure)
        if worker is not None:
            holdings = self.workers[worker]
            shared = sum(cached.size for cached in first.cached_values)
            holdings.reserved = max(first.memory - shared, sum(each.size for each in call))
            holdings.take_in(first.cached_values, kind.quota)
        return call

    def _home_for(self, closure: Closure, kinds: Kinds) -> int | None:
        def suits(worker: int) -> bool:
            return worker in self.workers and (kinds is None or self.kind_of(worker) in kinds)

        def load(worker: int) -> tuple[int, int]:
            return self._at_home[worker].count if worker in self._at_home else 0, worker

        prefer = closure.placement.prefer
        if prefer is not None and suits(prefer):
            return prefer
        for equals in (
            nearest(closure.cached_values, len(self.workers)) if closure.cached_values else ()
        ):
            if candidates := [*filter(suits, equals)]:
                return min(candidates, key=load)
        return None

    def _own_lines(self, worker: int | None) -> list[ClosureHeap]:
        lines = self._pinned.get(worker), self._at_home.get(worker)
        return [line for line in lines if line and line.count]

    def _shared_lines(self, kind: ResourceAmounts) -> list[ClosureHeap]:
        shared = self._shared.items()
        return [line for kinds, line in shared if line.count and (not kinds or kind in kinds)]

    def _overdue_lines(self, kind: ResourceAmounts) -> Iterator[ClosureHeap]:
        for line in self._overdue.values():
            first = line.first()[2]
            if not kind.lacks(first.placement.needs, first.memory):
                yield line

    def validate(self) -> None:
        lines = [*self._shared.values(), *self._pinned.values(), *self._at_home.values()]
        assert all(line.count == len([*line]) for line in lines)
        assert self._count == sum(line.count for line in lines)
        assert all(line.count and home in self.workers for home, line in self._at_home.items())
        assert self._overdue.keys() <= self._ticks.keys() <= self._at_home.keys()
        for worker, holdings in self.workers.items():
            assert holdings.held == sum(cached.size for cached in holdings.cached_values)
            assert all(worker in cached.holders for cached in holdings.cached_values)


def _line_in(lines: dict, key: object) -> ClosureHeap:
    return lines.get(key) or lines.setdefault(key, ClosureHeap())
