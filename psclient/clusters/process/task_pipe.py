"""A task's own end of its line to whoever started it."""

from __future__ import annotations

import os
import threading
from multiprocessing.connection import Connection
from typing import Any

from psclient.clusters.spec import Task, join_address


class Post:
    """Which task this process is, where it is, and the means to send and receive messages."""

    def __init__(self, task: Task, host: str, line: Connection) -> None:
        self.task = task
        self.host = host
        self._line = line
        self._sending = threading.Lock()

    def send(self, kind: str, detail: Any = None) -> None:
        with self._sending:
            self._line.send((kind, detail))

    def arrive(self, port: int | None = None) -> None:
        """Says that the task is up, and publishes its address if it has one."""
        self.send("arrived", (port and join_address(self.host, port), os.getpid()))

    def receive(self, timeout: float | None = None) -> Any:
        """The next message, or `None` on timeout."""
        return self._line.recv() if self._line.poll(timeout) else None
