"""Keeping the workers busy from a series of closures that is too long to schedule at once."""

from __future__ import annotations

import collections
import functools
import queue
from collections.abc import Generator, Iterator

from psclient.core.closure import Closure
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.scheduler import fusion
from psclient.membership.membership import Membership
from psclient.values.remote_value import RemoteValue, closure_of

# One that is running, one that is ready, and one for the time that it takes to refill.
_CALLS_PER_WORKER = 3


class InflightWindow:
    """Takes values from an iterator that schedules each as it is asked for."""

    def __init__(self, closures: CoordinatedClosureQueue, members: Membership) -> None:
        self._queue = closures
        self._membership = members
        self._taken = 0
        self._open: collections.deque[tuple[int, RemoteValue]] = collections.deque()

    @property
    def finished(self) -> int:
        """How many have finished with no gap before them. Any thread may ask."""
        taken, values = self._taken, self._open.copy()
        return next((n for n, value in values if not value.done() or value.exception()), taken)

    def in_order(self, values: Iterator[RemoteValue]) -> Generator[RemoteValue, None, None]:
        """Yields each when it has finished, or raises the first error.

        Closing this drops those that have not been dispatched, and waits for the others.
        """
        settled: queue.SimpleQueue[None] = queue.SimpleQueue()
        unsettled, wanted = 0, 1
        try:
            while True:
                while unsettled < wanted and (value := next(values, None)) is not None:
                    self._open.append((self._taken, value))
                    self._taken += 1
                    unsettled += 1
                    closure_of(value).listen(functools.partial(settled.put, None))
                    wanted = self._width(closure_of(value))
                if not unsettled:
                    return
                for _ in range(max(1, settled.qsize())):
                    settled.get()
                    unsettled -= 1
                while self._open and (first := self._open[0][1]).done():
                    if first.exception():
                        self._queue.done()  # raises the first error, which may be another's
                        first.fetch()
                    self._open.popleft()
                    yield first
        except GeneratorExit:
            self._queue.cancel(self._closures(), interrupt=False)
            raise
        except BaseException:
            self._queue.cancel(self._closures())
            raise

    def _closures(self) -> list[Closure]:
        return [closure_of(value) for _, value in self._open]

    def _width(self, closure: Closure) -> int:
        workers = max(1, len(self._membership.per_worker_registry.stores))
        return workers * _CALLS_PER_WORKER * fusion.call_size(closure)
