"""The interface through which a client uses any cluster that psclient has started."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable

from psclient.cluster.spec import Spec, Task


class Cluster(abc.ABC):
    """A set of servers that psclient has started, and what is declared of their sizes."""

    def __init__(self, worker_resources: dict[str, float], ps_memory: int | None) -> None:
        self._worker_resources = worker_resources
        self._ps_memory = ps_memory
        self._listeners: list[Callable[[Spec], object]] = []

    @property
    @abc.abstractmethod
    def spec(self) -> Spec:
        """The address of each task, as `{job: {index: "host:port"}}`."""

    @abc.abstractmethod
    def _replace(self, task: Task) -> None:
        """Kills a task's process, and asks for a new one."""

    def _notify_listeners(self, spec: Spec) -> None:
        for listener in self._listeners[::-1]:
            listener(spec)


# These are functions rather than methods, so that they are not part of a cluster's public API.


def replace_task(cluster: Cluster, task: Task) -> None:
    """Kills the process of one of the cluster's tasks, and asks for a new one."""
    cluster._replace(task)


def worker_resources(cluster: Cluster) -> dict[str, float]:
    """Returns the resources that each of the cluster's workers declares."""
    return cluster._worker_resources


def ps_memory(cluster: Cluster) -> int | None:
    """Returns the bytes that each of the cluster's ps tasks may use, or `None` for no limit."""
    return cluster._ps_memory


def subscribe_to_spec(cluster: Cluster, listener: Callable[[Spec], object]) -> Callable[[], None]:
    """Calls `listener` with the new spec whenever the cluster is scaled or closed.

    The call comes after new tasks have started, and before old ones are stopped. The spec is empty
    when the cluster closes. Returns a function that ends the subscription.
    """

    def unsubscribe() -> None:
        with contextlib.suppress(ValueError):
            cluster._listeners.remove(listener)

    cluster._listeners.append(listener)
    return unsubscribe
