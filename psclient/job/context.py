"""What a task of `run` can find out about itself."""

from __future__ import annotations

import json
import os
from dataclasses import astuple, dataclass

from psclient.clusters.spec import Spec

_VARIABLE = "PSCLIENT_TASK"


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


def current_task() -> TaskContext:
    """Describes the task that this process is part of. Raises `RuntimeError` outside `run`."""
    if _VARIABLE not in os.environ:
        raise RuntimeError("This process is not a task of psclient.run.")
    job, index, attempt, addresses, rank = json.loads(os.environ[_VARIABLE])
    spec = {name: {int(i): at for i, at in tasks.items()} for name, tasks in addresses.items()}
    return TaskContext(job, index, attempt, spec, rank)


def set_current_task(task: TaskContext) -> None:
    os.environ[_VARIABLE] = json.dumps(astuple(task))
