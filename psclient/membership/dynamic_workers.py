"""Finding the workers of a Kubeflow job that has `enableDynamicWorker`.

Its operator tells each worker only its own address and those of the ps tasks, and adds workers
while the job runs. Their addresses differ from that of worker 0 only in the index, so they can be
tried.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from psclient import background
from psclient.cluster.spec import Spec, Task
from psclient.rpc.channel import Channel
from psclient.timings import TIMINGS

_WORKER_0 = re.compile(r"([^.:]+-worker-)0([.:].*)")
_INDEXES_AHEAD = 8  # how far past the highest known index a search looks


def address_of(index: int, worker_0: str) -> str | None:
    """Returns a worker's address, or `None` if that of worker 0 is not one of Kubeflow's."""
    match = _WORKER_0.fullmatch(worker_0)
    return match and f"{match[1]}{index}{match[2]}"


def search(spec: Spec, found: Callable[[Spec], None]) -> Callable[[], None]:
    """Calls `found` with a larger spec whenever new workers answer. Returns a way to stop that."""
    workers, stopped = dict(spec["worker"]), threading.Event()

    def answering_address(index: int) -> str | None:
        task, address = Task("worker", index), address_of(index, workers[0])
        if not address:
            return None
        try:
            with Channel(task, address) as channel:
                return address if channel.identity(TIMINGS.probe) == task else None
        except PermissionError:
            return address  # as a member, it is reported for its token

    def loop() -> None:
        while not stopped.is_set():
            unknown = [i for i in range(max(workers) + _INDEXES_AHEAD + 1) if i not in workers]
            try:
                with ThreadPoolExecutor(_INDEXES_AHEAD) as pool:
                    answers = dict(zip(unknown, pool.map(answering_address, unknown), strict=True))
            except RuntimeError:  # the interpreter is ending, or has no thread to spare just now
                answers = {}
            if new := {index: address for index, address in answers.items() if address}:
                workers.update(new)
                # The client may have closed. A worker that is not admitted now is admitted later.
                with contextlib.suppress(PermissionError, RuntimeError, tf.errors.OpError):
                    found({**spec, "worker": dict(workers)})
            else:
                stopped.wait(TIMINGS.worker_search)

    background.thread("worker-search", loop).start()
    return stopped.set
