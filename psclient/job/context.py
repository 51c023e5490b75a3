"""What a task of `run` can find out about itself."""

from __future__ import annotations

from dataclasses import dataclass

from psclient.clusters.spec import Spec


@dataclass(frozen=True)
class TaskContext:
    """What `current_task` returns.

    Attributes:
        job: `"chief"`, `"worker"`, `"ps"` or `"evaluator"`.
        index: Its number within that job.
        attempt: How many attempts at the job have failed before this one.
        spec: The addresses at its start, as `{job: {index: "host:port"}}`.
        rank: Its number among the tasks that run `task_module`, or `None` if it is not one.
    """

    job: str
    index: int
    attempt: int
    spec: Spec
    rank: int | None = None


current: TaskContext | None = None


def current_task() -> TaskContext:
    """Describes the task that this process is. Raises `RuntimeError` unless `run` started it."""
    if current is None:
        raise RuntimeError("This process is not a task of psclient.run.")
    return current
