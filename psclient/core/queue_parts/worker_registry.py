"""The part of the queue that knows which workers exist, and which values each has cached."""

from __future__ import annotations

import collections
from collections.abc import Collection

from psclient.core.cached_values import CachedValue
from psclient.core.placement import Placement, ResourceAmounts
from psclient.core.queue_parts.shared_state import SharedState


class WorkerRegistry:
    """Declares and retires workers, and manages their cached values. It is `queue.workers`.

    A worker is *declared* while closures may wait for it, even if it is down just now. It is
    *attached*, by the `Dispatcher`, only while its thread takes calls.

    Attributes:
        unused_values: The cached values that nobody can use any more. The next `tick` frees their
            copies. Appending takes no lock, so a finalizer may do it on any thread.
    """

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._ready = shared.scheduler.ready
        self._lock = shared.lock
        self.unused_values: collections.deque[CachedValue] = collections.deque()

    def declare(self, worker: int, resources: ResourceAmounts) -> None:
        """Records that `worker` exists and has `resources`, so that closures may wait for it."""
        with self._lock, self._shared.changing() as scheduler:
            scheduler.declare(worker, resources)
            self._shared.idle_workers.wake(worker)

    def retire(self, worker: int, why: str) -> None:
        """Undoes `declare`, and fails the closures that no other worker could run.

        Args:
            why: A sentence for the error of those closures.
        """
        with self._lock, self._shared.changing() as scheduler:
            scheduler.retire(worker, why)
            self._shared.idle_workers.wake(worker)

    def wake(self, worker: int) -> None:
        """Makes the worker's current or next `get_call` return, so that its runner prepares."""
        with self._lock:
            self._shared.request_wake(worker)

    def store(self, cached_values: Collection[CachedValue], worker: int) -> None:
        """Has `worker` keep copies of values. Raises `NoMatchingWorkerError` if it never could."""
        with self._lock:
            size = sum(cached.size for cached in cached_values)
            self._ready.declared.eligible_resources(Placement(worker), size)
            self._ready.store(cached_values, worker)
            self._shared.request_wake(worker)

    def cached_on(self, worker: int) -> set[CachedValue]:
        """Returns the values that `worker` should have copies of."""
        with self._lock:
            cache = self._ready.attached.get(worker)
            return set(cache.cached_values if cache else ())

    def memory_used(self, worker: int) -> int:
        """Returns the bytes that the worker's cached values and its running call take."""
        with self._lock:
            cache = self._ready.attached.get(worker)
            return int(cache.cached_bytes + cache.reserved_bytes) if cache else 0

    def tick(self) -> None:
        """Does the periodic work. Call it four times a second.

        It frees the copies of `unused_values`, and lets other workers take the closures that have
        waited too long for the worker that they prefer.
        """
        with self._lock, self._shared.changing():
            self._ready.tick()
            while self.unused_values:
                cached = self.unused_values.popleft()
                for worker in list(cached.holders):
                    self._ready.attached[worker].drop([cached])
                    self._shared.request_wake(worker)
