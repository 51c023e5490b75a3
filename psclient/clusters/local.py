"""A cluster of real server processes on this machine."""

from __future__ import annotations

import itertools
import os
import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any

from psclient.clusters.base import Cluster
from psclient.clusters.spec import Spec, Task


class LocalCluster(Cluster):
    """Worker and ps processes on this machine, reachable from loopback only. Needs Linux.

    The processes end when the cluster is closed or its owner exits, even by SIGKILL.

    Args:
        workers: How many worker tasks to start.
        ps: How many parameter servers to start.
    """

    def __init__(self, workers: int = 2, ps: int = 1) -> None:
        _check_count("workers", workers)
        _check_count("ps", ps)
        if sys.platform != "linux":
            raise RuntimeError("LocalCluster needs Linux to keep its servers off the network.")
        self._lock = threading.RLock()
        self._tickets = itertools.count()
        self._line, far_end = Pipe()
        with far_end:
            nursery = _start_nursery(far_end)
        self._end = weakref.finalize(self, _end_nursery, nursery, self._line, os.getpid())
        try:
            self._spec = {
                job: {index: self._ask("start", Task(job, index)) for index in range(count)}
                for job, count in (("worker", workers), ("ps", ps))
            }
        except BaseException:
            self.close()
            raise

    @property
    def spec(self) -> Spec:
        """The address of each task, as `{job: {index: "host:port"}}`."""
        self._check_open()
        return {job: dict(tasks) for job, tasks in self._spec.items()}

    def pid(self, job: str, index: int) -> int:
        """The process id of a task, such as `pid("worker", 0)`."""
        if index not in self.spec.get(job, ()):
            raise ValueError(f"This cluster has no {Task(job, index)}. It has {self.spec}.")
        return self._ask("pid", Task(job, index))

    def close(self) -> None:
        """Ends every process, and returns when they are gone. It may be called again."""
        with self._lock:
            self._end()

    def __repr__(self) -> str:
        return f"LocalCluster(workers={len(self._spec['worker'])}, ps={len(self._spec['ps'])})"

    def _check_open(self) -> None:
        if not self._end.alive:
            raise RuntimeError("This LocalCluster is closed.")

    def _ask(self, command: str, *args: object) -> Any:
        with self._lock:
            self._check_open()
            ticket, answered = next(self._tickets), None
            try:
                self._line.send((ticket, command, *args))
                while answered != ticket:  # Ctrl-C may have left an earlier answer unread
                    answered, reply = self._line.recv()
            except (EOFError, ConnectionError):
                raise RuntimeError(
                    "The LocalCluster's parent process has died. Its output above may say why."
                ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply


def _check_count(name: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}.")


def _start_nursery(line: Connection) -> subprocess.Popen[bytes]:
    environment = {
        "TF_CPP_MIN_LOG_LEVEL": "3",  # a closure's error reaches the client; once is enough
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # workers here share this machine's GPUs
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.Popen(
        [sys.executable, "-m", "psclient.clusters.nursery", str(line.fileno()), str(os.getpid())],
        pass_fds=[line.fileno()],
        stdin=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,  # Ctrl-C is for the program, which may want to carry on
    )


def _end_nursery(nursery: subprocess.Popen[bytes], line: Connection, owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked copy of the owner is exiting
    with socket.socket(fileno=os.dup(line.fileno())) as connection:
        connection.shutdown(socket.SHUT_RDWR)  # reaches the nursery even if a fork shares the line
    line.close()
    nursery.wait()
