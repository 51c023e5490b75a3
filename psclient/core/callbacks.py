"""Runs the callbacks of `add_done_callback`, and says when psclient has called a user's code."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from absl import logging

from psclient.core.deadline import Deadline


class CallbackRunner:
    """Runs callbacks in order, on one thread that exists only while there are any.

    A callback blocks no worker and runs under no lock, so it may schedule, fetch and join.
    """

    def __init__(self) -> None:
        self._pending: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, callback: Callable[[], object]) -> None:
        """Adds a callback to run after those already submitted. It does not block."""
        with self._lock:
            self._pending.put(callback)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._loop, name="psclient-callbacks", daemon=True
                )
                self._thread.start()

    def flush(self, timeout: float | None = None) -> None:
        """Waits for the callbacks submitted so far. From a callback, it returns at once."""
        if self._thread in (None, threading.current_thread()):
            return
        reached = threading.Event()
        self.submit(reached.set)
        if not reached.wait(Deadline(timeout).remaining()):
            raise TimeoutError("Timed out waiting for a callback given to add_done_callback.")

    def _loop(self) -> None:
        while True:
            with self._lock:
                if self._pending.empty():
                    self._thread = None
                    return
            with contextlib.suppress(KeyboardInterrupt):  # here it can only be the callback's own
                run_isolated(self._pending.get())


def run_isolated(callback: Callable[[], object]) -> None:
    """Runs a callback on this thread, and logs any error except Ctrl-C instead of raising it."""
    outer, THREAD_ROLE.in_callback = THREAD_ROLE.in_callback, True
    try:
        callback()
    except KeyboardInterrupt:
        raise
    except BaseException:
        logging.exception("A callback given to add_done_callback raised.")
    finally:
        THREAD_ROLE.in_callback = outer


class _ThreadRole(threading.local):
    """What the current thread is doing.

    An error that is raised in a callback or in a plain callable never reaches the user's own
    thread. So the queue does not count it as delivered there.

    Attributes:
        in_callback: Whether it is running a function that was given to `add_done_callback`.
        is_worker: Whether it is the client's thread for a worker, which runs plain callables.
    """

    in_callback = False
    is_worker = False


THREAD_ROLE = _ThreadRole()


def refuse_on_worker_thread(method: str) -> None:
    """Raises in a plain callable, where a wait for all closures would include its own."""
    if THREAD_ROLE.is_worker:
        raise RuntimeError(f"A scheduled function cannot call {method}: it would wait for itself.")
