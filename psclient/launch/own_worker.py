"""The server of worker 0, in a cluster that has no chief and whose client is in that task."""

from __future__ import annotations

import atexit
import os

from psclient.cluster.spec import Spec, Task
from psclient.launch.engines.local import LocalEngine, beside_this_process, server_at
from psclient.launch.supervisor import TaskSupervisor, log_replacement
from psclient.process_state import PROCESS

_WORKER = Task("worker", 0)


def start_own_worker(spec: Spec) -> None:
    """Starts the server of worker 0 beside its client, unless that has been done already.

    It lasts as long as this process, so that later clients find it too.
    """
    if not (address := spec["worker"].get(0)):
        raise ValueError(f"The cluster has no /job:worker/task:0. It has {spec}.")
    if address not in PROCESS.own_workers:
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # the two share the GPUs
        PROCESS.own_workers.add(address)
        supervisor = TaskSupervisor(LocalEngine, beside_this_process({}), log_replacement)
        owner_pid = os.getpid()  # a fork runs the exit handlers too, and must not end the server
        atexit.register(lambda: supervisor.close() if os.getpid() == owner_pid else None)
        supervisor.open()
        supervisor.start(_WORKER, lambda _: server_at(_WORKER, address), restart=True)
