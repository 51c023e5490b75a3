"""The tasks that the client works with."""

from __future__ import annotations

import functools

from psclient.clusters.spec import Task
from psclient.core.cancellation import CancellationManager
from psclient.core.errors import closed_error
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.worker import Worker
from psclient.runtime import _private
from psclient.runtime.operands import Operands
from psclient.runtime.resources import Resources, Store
from psclient.runtime.runner import RemoteRunner
from psclient.runtime.status import WorkerStatus
from psclient.runtime.wire import Link


class Membership:
    """Holds a link to each task that TensorFlow is connected to, and a thread for each worker."""

    def __init__(self, queue: CoordinatedClosureQueue, manager: CancellationManager) -> None:
        self.resources = Resources()
        self._links = {
            Task(job, index): Link(Task(job, index), address, _private.context_id())
            for job, tasks in _private.connected_spec().items()
            for index, address in sorted(tasks.items())
        }
        operands = Operands(self._links)
        self._workers: dict[Worker, RemoteRunner] = {}
        for task, link in self._links.items():
            if task.job == "worker":
                store = Store(self.resources, task, functools.partial(queue.wake, task.index))
                self.resources.stores[task.index] = store
                runner = RemoteRunner(link, self._links, operands, store)
                self._workers[Worker(task.index, runner, queue, manager)] = runner
        for worker in self._workers:
            worker.start()

    def workers(self) -> dict[int, WorkerStatus]:
        links = [link for task, link in self._links.items() if task.job == "worker"]
        return {link.task.index: WorkerStatus(link.address, "live") for link in links}

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        for store in self.resources.stores.values():
            store.close(closed_error())
        for worker, runner in self._workers.items():
            worker.join(1)
            runner.close()
        for link in self._links.values():
            link.close()
