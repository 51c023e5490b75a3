"""The workers that wait for a call, each of which can be woken without waking the rest."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable

from psclient.core.placement import ResourceAmounts


class IdleWorkers:
    """Every method needs `lock` held. A sleeper counts as awake from the moment it is told."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._asleep: dict[threading.Condition, tuple[int | None, ResourceAmounts]] = {}
        # An index can have two threads for a moment: one that was lost, and its successor.
        self._by_worker: dict[int | None, dict[threading.Condition, None]] = {}
        self.by_kind: dict[ResourceAmounts, dict[threading.Condition, None]] = {}

    def sleep(self, worker: int | None, kind: ResourceAmounts, timeout: float | None) -> None:
        bed = threading.Condition(self._lock)
        self._asleep[bed] = worker, kind
        self._by_worker.setdefault(worker, {})[bed] = None
        self.by_kind.setdefault(kind, {})[bed] = None
        try:
            bed.wait(timeout)
        finally:
            self._wake([bed])

    def wake(self, worker: int | None) -> None:
        self._wake(self._by_worker.get(worker, ()))

    def wake_one_of(self, kind: ResourceAmounts) -> None:
        self._wake(itertools.islice(self.by_kind[kind], 1))

    def wake_all(self) -> None:
        self._wake(self._asleep)

    def _wake(self, beds: Iterable[threading.Condition]) -> None:
        for bed in list(beds):
            bed.notify()
            if bed in self._asleep:  # in this order, so that the sleeper can finish it after Ctrl-C
                worker, kind = self._asleep[bed]
                _discard(self._by_worker, worker, bed)
                _discard(self.by_kind, kind, bed)
                del self._asleep[bed]


def _discard(groups: dict, key: object, bed: threading.Condition) -> None:
    groups.get(key, {}).pop(bed, None)
    if not groups.get(key):
        groups.pop(key, None)
