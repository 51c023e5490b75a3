"""Real processes on this machine."""

from __future__ import annotations

import os
import time

from psclient.clusters.managed import ManagedCluster
from psclient.clusters.spec import Task
from psclient.clusters.task_spec import TaskSpec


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
        slot = self._supervisor.slots[Task(job, index)]
        while not ((pid := slot.pid) and _exists(pid)):
            self._check_open()
            if slot.failed_starts or (
                slot.exit_reason and not slot.relaunch_at and not slot.restart
            ):
                raise RuntimeError(f"{slot.task} has died, and has not been restarted.")
            time.sleep(0.005)
        return pid

    def _stop(self, task: Task) -> None:
        pid = self._supervisor.slots[task].pid
        super()._stop(task)
        while pid and _exists(pid) and not self._closed:
            time.sleep(0.005)


def _exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")
