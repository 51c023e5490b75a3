"""Real processes on this machine."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from psclient.clusters.engine import Engine, Order, Report, Setup
from psclient.clusters.managed import ManagedCluster
from psclient.clusters.nursery import Nursery
from psclient.clusters.spec import Task
from psclient.clusters.tasks import TaskSpec


class LocalCluster(ManagedCluster):
    """Worker and ps processes on this machine, reachable from loopback only. Needs Linux.

    The processes end when the cluster is closed or its owner exits, even by SIGKILL.

    Args:
        workers: How many worker tasks to start, or a `TaskSpec`.
        ps: How many parameter servers to start.
        restart: Whether a task that dies is started again, as a cluster manager would do.
    """

    def __init__(
        self, workers: TaskSpec | int = 2, ps: TaskSpec | int = 1, *, restart: bool = True
    ) -> None:
        super().__init__("local", workers, ps, restart=restart)

    def pid(self, job: str, index: int) -> int:
        """The current process id of a task, such as `pid("worker", 0)`."""
        if index not in self.spec.get(job, ()):
            raise ValueError(f"This cluster has no {Task(job, index)}. It has {self.spec}.")
        berth = self._fleet.berths[Task(job, index)]
        while not ((pid := berth.pid) and _exists(pid)):
            self._check_open()
            if berth.stillborn or (berth.ending and not berth.relaunch_at and not berth.replaced):
                raise RuntimeError(f"{berth.task} has died, and has not been restarted.")
            time.sleep(0.005)
        return pid

    def _stop(self, task: Task) -> None:
        pid = self._fleet.berths[task].pid
        super()._stop(task)
        while pid and _exists(pid) and not self._closed:
            time.sleep(0.005)


def _exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


class LocalEngine(Engine):
    """One nursery for all tasks. Its `environment` is the path of a Python interpreter."""

    def __init__(self, setup: Setup, deliver: Callable[[Report], None]) -> None:
        super().__init__(setup, deliver)
        if sys.platform != "linux":
            raise RuntimeError("Local tasks need Linux to keep their servers off the network.")
        python = setup.environment or sys.executable
        if not isinstance(python, str | os.PathLike) or not (found := shutil.which(python)):
            raise ValueError(f"Locally, environment must be a Python interpreter, not {python!r}.")
        self._python = os.path.abspath(found)
        self._nursery: Nursery | None = None
        self._directory: Path | None = None

    def open(self) -> None:
        luggage, cwd = self.setup.luggage, None
        path = [] if self.setup.environment else [os.path.abspath(entry) for entry in sys.path]
        if self.setup.environment or len(luggage.paths) > 1:
            self._directory = Path(tempfile.mkdtemp(prefix="psclient-"))
            luggage.link_into(self._directory)
            path.insert(0, str(self._directory))
            if any(Path(name).absolute() != source for name, source in luggage.files.items()):
                cwd = path[0]
        self._nursery = Nursery(
            self.deliver, "127.0.0.1", self.setup.preload, self.setup.env, path, cwd, self._python
        )

    def launch(self, ticket: int, order: Order) -> None:
        self._send("launch", ticket, order)

    def tell(self, ticket: int, message: Any) -> None:
        self._send("tell", ticket, message)

    def release(self, ticket: int) -> None:
        self._send("release", ticket)

    def close(self, error: BaseException | None) -> None:
        if self._nursery:
            self._nursery.close()
        if directory := self._directory:
            shutil.rmtree(directory / "__pycache__", ignore_errors=True)
            if any(not path.is_symlink() and path.is_file() for path in directory.rglob("*")):
                print(f"The tasks have left files in {directory}.", file=sys.stderr)
            else:
                shutil.rmtree(directory)

    def _send(self, *command: Any) -> None:
        assert self._nursery
        self._nursery.send(*command)
