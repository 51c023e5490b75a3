"""Passes a request to stop from the queue to the calls that are running."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from psclient.core.outcome import CallReport


class CancelScope:
    """Tells the runner of one call that the call should stop.

    Each call gets a new scope, so an old request can never stop a later call.

    Args:
        spares: Says whether the closure at an index of the call is still wanted. The runner must
            not abort the call while that closure runs, or the closure would have to run again.

    Attributes:
        cancelled: Set by `cancel`, and never cleared.
        abandon: Reports the call from another thread, if its own thread cannot be stopped. What the
            runner returns later is then ignored. The `Worker` sets it.
    """

    def __init__(self, spares: Callable[[int], bool] = lambda position: False) -> None:
        self.spares = spares
        self.cancelled = False
        self.abandon: Callable[[CallReport], object] = bool
        self._lock = threading.Lock()
        self._stop: Callable[[], object] | None = None

    def cancel(self) -> None:
        """Asks the call to stop, and does not wait for it. Asking again does nothing."""
        with self._lock:
            self.cancelled = True
            stop, self._stop = self._stop, None
        if stop:
            stop()

    def on_cancel(self, stop: Callable[[], object]) -> None:
        """Calls `stop` once, whether the cancellation came before this or comes after.

        `stop` may run under the queue's lock, so it must not block.
        """
        with self._lock:
            if not self.cancelled:
                self._stop = stop
                return
        stop()


class CancellationManager:
    """Keeps the scope of each running call, so that one call or all can be cancelled.

    Unlike TensorFlow's manager, it can be used again after a cancellation.
    """

    def __init__(self) -> None:
        self._scopes: dict[CancelScope, int] = {}

    @contextlib.contextmanager
    def scope(self, worker: int, spares: Callable[[int], bool]) -> Iterator[CancelScope]:
        """Makes the scope of one call on `worker`. `start_cancel` reaches it within this block."""
        scope = CancelScope(spares)
        self._scopes[scope] = worker
        try:
            yield scope
        finally:
            del self._scopes[scope]

    def start_cancel(self, worker: int | None = None) -> None:
        """Cancels all running calls, or only that of `worker`. It does not wait for them."""
        for scope, owner in self._scopes.copy().items():
            if worker in (None, owner):
                scope.cancel()
