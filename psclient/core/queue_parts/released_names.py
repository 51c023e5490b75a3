"""The names that the queue was first released with, each of which forwards to its part."""

from __future__ import annotations

import abc
import collections
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from psclient.core.cached_values import CachedValue
from psclient.core.call_report import CallReport
from psclient.core.closure import Closure
from psclient.core.placement import ResourceAmounts
from psclient.core.queue_parts.barrier import DispatchBarrier
from psclient.core.queue_parts.dispatcher import Dispatcher
from psclient.core.queue_parts.worker_registry import WorkerRegistry
from psclient.core.scheduler.state import DispatchLimit


class ReleasedNames(abc.ABC):
    """Keeps older programs working with `CoordinatedClosureQueue`, which inherits from it.

    It holds no logic. Never rename a method or a parameter here, and use the parts in new code.
    """

    dispatcher: Dispatcher
    workers: WorkerRegistry
    barrier: DispatchBarrier

    # Renamed on the queue itself.

    @abc.abstractmethod
    def clear_error(self, error_type: type[BaseException]) -> None: ...

    @abc.abstractmethod
    def counts_by_state(self) -> dict[str, int]: ...

    def forgive(self, kind: type[BaseException]) -> None:
        self.clear_error(kind)

    def tally(self) -> dict[str, int]:
        return self.counts_by_state()

    # The stock queue's methods. Each is a call of one closure, on the path that workers take.

    def get(self, timeout: float | None = None) -> Closure | None:
        """Makes the next closure inflight. Returns `None` on timeout, and once closed."""
        return self.dispatcher.get_one(timeout)

    def mark_finished(self, closure: Closure, result: Any = None) -> None:
        """Settles an inflight closure with its result."""
        self.dispatcher.report([closure], CallReport([result]))

    def mark_failed(self, closure: Closure, error: BaseException) -> None:
        """Settles an inflight closure with an error. Only the first error becomes pending."""
        self.dispatcher.report([closure], CallReport(error=error))

    def put_back(self, closure: Closure) -> None:
        """Queues an inflight closure again, even if the queue is full, unless it was cancelled."""
        self.dispatcher.report([closure], CallReport(interrupted=True))

    # Now on `dispatcher`.

    @property
    def depth(self) -> int:
        return self.dispatcher.queued

    def attach(self, worker: int) -> None:
        self.dispatcher.attach(worker)

    def detach(self, worker: int) -> None:
        self.dispatcher.detach(worker)

    def get_call(
        self, worker: int, timeout: float | None = None, retired: Callable[[], bool] = bool
    ) -> list[Closure]:
        return self.dispatcher.get_call(worker, timeout, retired)

    def report(self, call: Sequence[Closure], report: CallReport) -> None:
        self.dispatcher.report(call, report)

    def expire(self, closure: Closure, attempt: int) -> None:
        self.dispatcher.expire(closure, attempt)

    def salvage(self, worker: int, error: BaseException) -> None:
        self.dispatcher.abort_after_bug(worker, error)

    # Now on `workers`.

    @property
    def dropped(self) -> collections.deque[CachedValue]:
        return self.workers.unused_values

    def declare(self, worker: int, has: ResourceAmounts) -> None:
        self.workers.declare(worker, has)

    def retire(self, worker: int, why: str) -> None:
        self.workers.retire(worker, why)

    def wake(self, worker: int) -> None:
        self.workers.wake(worker)

    def store(self, blobs: Collection[CachedValue], worker: int) -> None:
        self.workers.store(blobs, worker)

    def held_by(self, worker: int) -> set[CachedValue]:
        return self.workers.cached_on(worker)

    def memory_used(self, worker: int) -> int:
        return self.workers.memory_used(worker)

    def tick(self) -> None:
        self.workers.tick()

    # Now on `barrier`.

    @property
    def finished(self) -> int:
        return self.barrier.finished_steps

    def headroom(self) -> int:
        return self.barrier.steps_allowed()

    def hold(self, limit: int) -> AbstractContextManager[DispatchLimit]:
        return self.barrier.limit(limit)

    def move(self, hold: DispatchLimit, limit: int) -> None:
        self.barrier.move(hold, limit)

    def reach(self, hold: DispatchLimit, timeout: float | None = None) -> None:
        self.barrier.wait_for(hold, timeout)

    def paused(self) -> AbstractContextManager[None]:
        return self.barrier.paused()
