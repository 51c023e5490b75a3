"""The entry point of a worker or ps that an engine has started."""

from __future__ import annotations

import contextlib
import functools

from psclient.cluster import network, server
from psclient.cluster.spec import split_address
from psclient.launch.process.task_pipe import TaskPipe


def run_server(pipe: TaskPipe, former_address: str | None, cores: int | None = None) -> None:
    """Runs a worker or ps that an engine has started, on a free port, until it is killed.

    A replacement first tries the port of the process that it replaces. `cores` is the task's share
    of its machine.
    """
    serve = functools.partial(
        server.serve_at, pipe.task, pipe.host, on_start=pipe.announce_started, cores=cores
    )
    if former_address:
        with contextlib.suppress(network.PortInUseError):
            return serve(split_address(former_address)[1])
    serve(0)
