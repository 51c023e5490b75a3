"""What passes between a fork server and its owner."""

from __future__ import annotations

from typing import Any, NamedTuple

from psclient.clusters.spec import Task


class EntryPoint(NamedTuple):
    """What one process is to do: call `main`, a "module:function", with a `Post` and `args`."""

    task: Task
    main: str
    args: tuple[Any, ...] = ()


class ProcessEvent(NamedTuple):
    """News of the process with some ticket, or with `None` of all of them.

    The kinds are "stdout" and "stderr" with a line; "boot" with one from before it was forked,
    which matters only if it fails; "exit" with a phrase that says how, or `None` for success; and
    whatever the process itself sends.
    """

    launch_id: int | None
    kind: str
    detail: Any = None
