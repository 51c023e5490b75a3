"""A task's own end of its line to whoever started it."""

from __future__ import annotations

import os
import threading
from multiprocessing.connection import Connection
from typing import Any

from psclient.clusters.spec import Task, join_address


class TaskPipe:
    """Which task this process is, where it is, and the means to send and receive messages."""

    def __init__(self, task: Task, host: str, connection: Connection) -> None:
        self.task = task
        self.host = host
        self._connection = connection
        self._send_lock = threading.Lock()

    def send(self, kind: str, detail: Any = None) -> None:
        with self._send_lock:
            self._connection.send((kind, detail))

    def announce_started(self, port: int | None = None) -> None:
        """Says that the task is up, and publishes its address if it has one."""
        self.send("started", (port and join_address(self.host, port), os.getpid()))

    def receive(self, timeout: float | None = None) -> Any:
        """The next message, or `None` on timeout."""
        return self._connection.recv() if self._connection.poll(timeout) else None
