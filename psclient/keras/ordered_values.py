"""Schedules a long series of closures a few at a time, and yields their values in order."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Generator, Iterator

from psclient.core.scheduler import fusion
from psclient.data.closure_window import ClosureWindow
from psclient.internals import ClientInternals
from psclient.values.remote_value import RemoteValue, closure_of

# Each worker has one call running, one ready, and one more to cover the time that refilling takes.
_CALLS_PER_WORKER = 3


class OrderedValues:
    """Yields the values of a series of closures in order, and counts those that have finished."""

    def __init__(self, client: ClientInternals) -> None:
        self._client = client
        self._scheduled = 0
        # The values that have not been yielded, each with its number in the series.
        self._pending: collections.deque[tuple[int, RemoteValue]] = collections.deque()

    @property
    def finished(self) -> int:
        """How many closures have succeeded, up to the first that has not. Any thread may ask."""
        scheduled, pending = self._scheduled, self._pending.copy()
        return next((n for n, value in pending if not value.done() or value.exception()), scheduled)

    def run(
        self, values: Iterator[RemoteValue], pauses: Iterator[bool] | None = None
    ) -> Generator[RemoteValue, None, None]:
        """Yields each value in order when it has finished, or raises the first error.

        Closing the generator cancels the closures that have not started, and waits for the others.

        Args:
            values: An iterator that schedules a closure each time it is asked for a value.
            pauses: Says for each value whether to pause after it. No later closure is then
                scheduled until the caller has taken that value, and asks for the next.
        """
        client, per_worker, pause = self._client, 1, False
        pauses = pauses or itertools.repeat(False)
        with ClosureWindow(client.queue, client.membership, interrupt_on_close=False) as window:
            while True:
                while window.has_room(per_worker) and not (pause and self._pending):
                    if (value := next(values, None)) is None:
                        break
                    pause = next(pauses)
                    self._pending.append((self._scheduled, value))
                    self._scheduled += 1
                    window.add(closure := closure_of(value))
                    per_worker = _CALLS_PER_WORKER * fusion.call_size(closure)
                if not window.outstanding:
                    return
                window.wait()
                while self._pending and (first := self._pending[0][1]).done():
                    window.remove(closure_of(first))
                    self._pending.popleft()
                    yield first
