"""The messages that pass between a fork server and the process that owns it."""

from __future__ import annotations

from typing import Any, NamedTuple

from psclient.cluster.spec import Task


class EntryPoint(NamedTuple):
    """The function that a task's process runs.

    Attributes:
        main: The function's name, as "module:function". It is called with a `TaskPipe` and `args`.
    """

    task: Task
    main: str
    args: tuple[Any, ...] = ()


class ProcessEvent(NamedTuple):
    """Something that happened to a task's process.

    Attributes:
        launch_id: Which process it is about. `None` means all processes of the cluster.
        kind: "stdout" or "stderr" for a line that the task printed. "boot" for a line printed
            before the task was forked, which is shown only if the start fails or is slow. "exit"
            when it has ended. Any other kind was sent by the task through its `TaskPipe`.
        detail: The line, or what the task sent. For "exit", a phrase such as "exited with status
            1", or `None` after success.
    """

    launch_id: int | None
    kind: str
    detail: Any = None


TERMINATE = "terminate"
"""A message that has the effect of SIGTERM on the chief."""


class Evaluated(NamedTuple):
    """A message that tells the chief of a checkpoint that the evaluator has done."""

    path: str


class Finish(NamedTuple):
    """A message that tells the evaluator that training is over.

    Attributes:
        held: The checkpoints that the chief has kept only for the evaluator, which deletes them.
    """

    held: list[str]
