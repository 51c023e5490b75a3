"""The workers that wait for a call, each of which can be woken without waking the rest."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from psclient.core.placement import ResourceAmounts


class IdleWorkers:
    """Lets worker threads sleep, each on its own condition, until they are needed.

    Every method needs `lock` held. A thread counts as awake from the moment it is notified, so two
    closures never wake the same thread.

    Attributes:
        by_resources: The sleeping threads, grouped by their worker's resources. No group is empty.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._asleep: dict[threading.Condition, tuple[int, ResourceAmounts]] = {}
        # An index can have two threads for a moment: the lost worker's, and its replacement's.
        self._by_worker: dict[int, dict[threading.Condition, None]] = {}
        self.by_resources: dict[ResourceAmounts, dict[threading.Condition, None]] = {}
        self._waking: dict[ResourceAmounts, threading.Condition] = {}

    def sleep(self, worker: int, resources: ResourceAmounts, timeout: float | None) -> None:
        """Releases the lock, and blocks until this thread is woken or the timeout passes."""
        waiter = threading.Condition(self._lock)
        self._asleep[waiter] = worker, resources
        self._by_worker.setdefault(worker, {})[waiter] = None
        self.by_resources.setdefault(resources, {})[waiter] = None
        try:
            waiter.wait(timeout)
        finally:
            if self._waking.get(resources) is waiter:
                del self._waking[resources]
            self._wake([waiter])

    def wake(self, worker: int) -> None:
        self._wake(self._by_worker.get(worker, ()))

    def wake_one_of(self, resources: ResourceAmounts) -> None:
        """Wakes the thread that has slept longest among those with these resources."""
        waiter = next(iter(self.by_resources[resources]))
        self._wake([waiter])
        self._waking[resources] = waiter

    def is_waking(self, resources: ResourceAmounts) -> bool:
        """Returns whether the thread that `wake_one_of` last woke in this group has yet to run."""
        return resources in self._waking

    def wake_all(self) -> None:
        self._wake(self._asleep)

    def _wake(self, waiters: Iterable[threading.Condition]) -> None:
        for waiter in list(waiters):
            waiter.notify()
            if waiter in self._asleep:  # deleted last, so that after Ctrl-C the waiter ends the job
                worker, resources = self._asleep[waiter]
                _discard(self._by_worker, worker, waiter)
                _discard(self.by_resources, resources, waiter)
                del self._asleep[waiter]


def _discard(groups: dict, key: object, waiter: threading.Condition) -> None:
    groups.get(key, {}).pop(waiter, None)
    if not groups.get(key):
        groups.pop(key, None)
