"""Telling a running call to stop."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class CancelScope:
    """The cancellation state of one attempt. It is never reused, so it is never stale.

    Args:
        spares: Whether the member at some position of the call is still wanted. A cancelled call
            must not be aborted while that one runs, or it would have to run again.
    """

    def __init__(self, spares: Callable[[int], bool] = lambda position: False) -> None:
        self.spares = spares
        self.cancelled = False
        self._lock = threading.Lock()
        self._stop: Callable[[], object] | None = None

    def cancel(self) -> None:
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
    """Knows the scope of each attempt in progress. Unlike TensorFlow's, it is never spent."""

    def __init__(self) -> None:
        self._scopes: dict[CancelScope, int] = {}

    @contextlib.contextmanager
    def scope(
        self, worker: int, spares: Callable[[int], bool] = lambda position: False
    ) -> Iterator[CancelScope]:
        scope = CancelScope(spares)
        self._scopes[scope] = worker
        try:
            yield scope
        finally:
            del self._scopes[scope]

    def start_cancel(self, worker: int | None = None) -> None:
        """Cancels the attempts now in progress, or one worker's. It does not wait for them."""
        for scope, owner in self._scopes.copy().items():
            if worker in (None, owner):
                scope.cancel()
