"""`current_task`, by which code in a task of a job finds out which task it is."""

from __future__ import annotations

import json
import os
from dataclasses import astuple, dataclass

from psclient.cluster.spec import Spec

_VARIABLE = "PSCLIENT_TASK"


@dataclass(frozen=True)
class TaskContext:
    """A description of one task of a job. `current_task` returns it.

    Attributes:
        job: `"chief"`, `"worker"`, `"ps"` or `"evaluator"`.
        index: The task's index within that job.
        attempt: How many attempts at the job have failed before this one.
        spec: The cluster's addresses when the task started, as `{job: {index: "host:port"}}`.
        rank: Its number among the tasks that run `task_module`, or `None` if it is not one.
    """

    job: str
    index: int
    attempt: int
    spec: Spec
    rank: int | None = None


def current_task() -> TaskContext:
    """Returns a `TaskContext` that describes the task in which it is called.

    Call it in the `train_fn`, `evaluate_fn` or `task_module` of `run`, or in the function of
    `psclient run`.

    Raises:
        RuntimeError: This process is not a task of `run`.

    Example:
        ```python
        def train(client):
            task = psclient.current_task()
            return task.job, task.attempt

        assert psclient.run(train, {"worker": 1, "ps": 1}) == ("chief", 0)
        ```
    """
    if not is_task():
        raise RuntimeError("This process is not a task of psclient.run.")
    job, index, attempt, addresses, rank = json.loads(os.environ[_VARIABLE])
    spec = {name: {int(i): at for i, at in tasks.items()} for name, tasks in addresses.items()}
    return TaskContext(job, index, attempt, spec, rank)


def set_current_task(task: TaskContext) -> None:
    """Sets what `current_task` returns, in this process and in those that it starts."""
    os.environ[_VARIABLE] = json.dumps(astuple(task))


def is_task() -> bool:
    """Returns whether this process has been told which task it is."""
    return _VARIABLE in os.environ
