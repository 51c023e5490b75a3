"""A cluster of real server processes on this machine."""

from __future__ import annotations

import atexit
import itertools
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any

from psclient.clusters.base import Cluster
from psclient.clusters.spec import Spec, Task
from psclient.units import check_count


class LocalCluster(Cluster):
    """Worker and ps processes on this machine, reachable from loopback only. Needs Linux.

    The processes end when the cluster is closed or its owner exits, even by SIGKILL.

    Args:
        workers: How many worker tasks to start.
        ps: How many parameter servers to start.
        restart: Whether a task that dies is started again, as a cluster manager would do.
    """

    def __init__(self, workers: int = 2, ps: int = 1, *, restart: bool = True) -> None:
        super().__init__()
        check_count("workers", workers, least=1)
        check_count("ps", ps, least=1)
        if sys.platform != "linux":
            raise RuntimeError("LocalCluster needs Linux to keep its servers off the network.")
        self._owner = os.getpid()
        self._closed = False
        self._talking = threading.RLock()
        self._scaling = threading.Lock()
        self._leaving: set[Task] = set()
        self._tickets = itertools.count()
        self._line, far_end = Pipe()
        with far_end:
            self._nursery = _start_nursery(far_end, restart)
        atexit.register(self.close)
        try:
            for job, count in (("worker", workers), ("ps", ps)):
                for index in range(count):
                    self._ask("start", Task(job, index))
        except BaseException:
            self.close()
            raise

    @property
    def spec(self) -> Spec:
        """The address of each task, as `{job: {index: "host:port"}}`."""
        spec: Spec = {"worker": {}, "ps": {}}
        with self._talking:
            for task, address in sorted(self._ask("addresses").items()):
                if task not in self._leaving:
                    spec[task.job][task.index] = address
        return spec

    def pid(self, job: str, index: int) -> int:
        """The current process id of a task, such as `pid("worker", 0)`."""
        if index not in self.spec.get(job, ()):
            raise ValueError(f"This cluster has no {Task(job, index)}. It has {self.spec}.")
        return self._ask("pid", Task(job, index))

    def scale(self, workers: int) -> None:
        """Starts or stops workers until those numbered below `workers` are running, and no others.

        A connected client admits the new ones, and drains the others, before this returns.
        """
        check_count("workers", workers, least=0)
        with self._scaling:
            for index in range(workers):
                self._ask("start", Task("worker", index))
            try:
                self._leaving = {Task("worker", i) for i in self.spec["worker"] if i >= workers}
                self._announce(self.spec)
                for task in self._leaving:
                    self._ask("stop", task)
            finally:
                with self._talking:
                    self._leaving = set()

    def close(self) -> None:
        """Closes its client, and returns when every process is gone. It may be called again."""
        if self._closed or os.getpid() != self._owner:  # a fork of the owner may be exiting
            return
        try:
            self._announce({})
        finally:
            self._end_nursery()

    def _replace(self, task: Task) -> None:
        self._ask("replace", task)

    def _end_nursery(self) -> None:
        with self._talking:
            if not self._closed:
                self._closed = True
                atexit.unregister(self.close)
                # Unlike closing, this reaches the nursery even if a fork shares the line.
                with self._line, socket.socket(fileno=os.dup(self._line.fileno())) as line:
                    line.shutdown(socket.SHUT_RDWR)
            self._nursery.wait()

    def _ask(self, command: str, *args: object) -> Any:
        with self._talking:
            if self._closed:
                raise RuntimeError("This LocalCluster is closed.")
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


def _start_nursery(line: Connection, restart: bool) -> subprocess.Popen[bytes]:
    environment = {
        "TF_CPP_MIN_LOG_LEVEL": "3",  # a closure's error reaches the client; once is enough
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # workers here share this machine's GPUs
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    arguments = line.fileno(), os.getpid(), int(restart)
    return subprocess.Popen(
        [sys.executable, "-m", "psclient.clusters.nursery", *map(str, arguments)],
        pass_fds=[line.fileno()],
        stdin=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,  # Ctrl-C is for the program, which may want to carry on
    )
