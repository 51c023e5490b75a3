"""The server of worker 0, in a cluster that has no chief and whose client is in that task."""

from __future__ import annotations

import atexit
import os

from psclient.cluster.spec import Spec, Task
from psclient.launch.process.child_command import start_server

_own_workers: set[str] = set()


def start_own_worker(spec: Spec) -> None:
    """Starts the server of worker 0 beside its client, unless that has been done already.

    It lasts as long as this process, so that later clients find it too.
    """
    if not (address := spec["worker"].get(0)):
        raise ValueError(f"The cluster has no /job:worker/task:0. It has {spec}.")
    if address not in _own_workers:
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # the two share the GPUs
        _own_workers.add(address)
        atexit.register(start_server(Task("worker", 0), address, {}).kill)
