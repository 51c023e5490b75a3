"""`TaskPipe`, through which a task talks to the program that asked for it."""

from __future__ import annotations

import os
import threading
from multiprocessing.connection import Connection
from typing import Any

from psclient.cluster.spec import Task, join_address


class TaskPipe:
    """A task's end of its connection to the `TaskSupervisor`, by way of the fork server.

    Attributes:
        task: Which task this process is.
        host: The name by which other machines reach this one.
    """

    def __init__(self, task: Task, host: str, connection: Connection) -> None:
        self.task = task
        self.host = host
        self._connection = connection
        self._send_lock = threading.Lock()

    def send(self, kind: str, detail: Any = None) -> None:
        """Sends an event to the supervisor."""
        with self._send_lock:
            self._connection.send((kind, detail))

    def announce_started(self, port: int | None = None) -> None:
        """Tells the supervisor that the task is up, and its address if it listens on a port."""
        self.send("started", (port and join_address(self.host, port), os.getpid()))

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the next message, or `None` if there is none within `timeout` seconds."""
        return self._connection.recv() if self._connection.poll(timeout) else None
