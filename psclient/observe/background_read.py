"""`BackgroundRead`: asks the ps tasks something, without ever waiting long for one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

import tensorflow as tf

from psclient import background
from psclient.core.deadline import Deadline
from psclient.membership.membership import Membership


class BackgroundRead:
    """Runs one read at a time in a thread, and drops the error of a ps. Any thread may use it.

    Args:
        seconds: For how long after a read has begun its callers wait for it.
    """

    def __init__(self, name: str, membership: Membership, seconds: float) -> None:
        self._name, self._membership, self._seconds = name, membership, seconds
        self._thread: threading.Thread | None = None
        self._deadline = Deadline(0)
        self._lock = threading.Lock()

    def run(self, read: Callable[[], object]) -> None:
        """Starts `read` unless one is running or a ps has failed, and waits a while for its end."""
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                if self._membership.ps_failure or self._membership.closed:
                    return
                self._thread = background.thread(self._name, _without_ps_errors, read)
                self._thread.start()
                self._deadline = Deadline(self._seconds)
            thread = self._thread
        thread.join(self._deadline.remaining())


def _without_ps_errors(read: Callable[[], object]) -> None:
    with contextlib.suppress(tf.errors.OpError):
        read()
