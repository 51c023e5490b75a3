"""`LocalCluster`, which runs workers and ps tasks as processes on this machine."""

from __future__ import annotations

import os
import time

from psclient.cluster.spec import Task
from psclient.launch.managed import ManagedCluster
from psclient.launch.task_spec import TaskSpec


class LocalCluster(ManagedCluster):
    """A cluster of worker and ps processes on this machine. It needs Linux.

    The constructor returns when every server is up. The servers answer on loopback only, and only
    to your program and the processes that it starts. They end when the cluster is closed or when
    your process exits, even by SIGKILL.

    Args:
        workers: How many workers to start, or a `TaskSpec`.
        ps: How many ps tasks to start, or a `TaskSpec`.
        restart: Whether a task that dies is started again, as a cluster manager would do.

    Example:
        ```python
        with psclient.LocalCluster(workers=2, ps=1) as cluster, psclient.Client(cluster) as client:
            assert client.schedule(tf.function(lambda: tf.constant(6) * 7)).fetch() == 42
        ```
    """

    def __init__(
        self, workers: TaskSpec | int = 2, ps: TaskSpec | int = 1, *, restart: bool = True
    ) -> None:
        super().__init__("local", workers, ps, restart=restart)

    def pid(self, job: str, index: int) -> int:
        """Returns the process id of a task. During a restart, it waits for the new process.

        Args:
            job: `"worker"` or `"ps"`.
            index: The task's index within that job.

        Raises:
            ValueError: The cluster has no such task.
            RuntimeError: The task has died and has not been restarted, or the cluster is closed.

        Example:
            ```python
            import os
            import signal

            with psclient.LocalCluster(workers=1) as cluster:
                os.kill(cluster.pid("worker", 0), signal.SIGKILL)  # acts like a preemption
            ```
        """
        if index not in self.spec.get(job, ()):
            raise ValueError(f"This cluster has no {Task(job, index)}. It has {self.spec}.")
        supervised = self._supervisor.supervised_tasks[Task(job, index)]
        while not ((pid := supervised.pid) and _exists(pid)):
            self._check_open()
            if supervised.failed_starts or (
                supervised.exit_reason and not supervised.relaunch_at and not supervised.restart
            ):
                raise RuntimeError(f"{supervised.task} has died, and has not been restarted.")
            time.sleep(0.005)
        return pid

    def _stop(self, task: Task) -> None:
        """Stops a task, and waits until its process is gone."""
        pid = self._supervisor.supervised_tasks[task].pid
        super()._stop(task)
        while pid and _exists(pid) and not self._closed:
            time.sleep(0.005)


def _exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")
