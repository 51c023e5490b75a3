"""What every kind of cluster has in common."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from typing import TypeVar

from psclient.clusters.spec import Spec, Task

_Self = TypeVar("_Self", bound="Cluster")


class Cluster(abc.ABC):
    """Servers that psclient has started. Leaving `with` ends them."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[Spec], object]] = []

    @property
    @abc.abstractmethod
    def spec(self) -> Spec:
        """The address of each task, as `{job: {index: "host:port"}}`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends every task. It may be called again."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def _replace(self, task: Task) -> None:
        """Kills a task's process, and has another started."""

    def _worker_resources(self) -> dict[str, float]:
        return {}

    def _notify_listeners(self, spec: Spec) -> None:
        for listener in self._listeners[::-1]:
            listener(spec)


# These are functions so that a cluster shows users nothing but its API.


def replace(cluster: Cluster, task: Task) -> None:
    cluster._replace(task)


def resources_of(cluster: Cluster) -> dict[str, float]:
    """What each of its workers is declared with."""
    return cluster._worker_resources()


def subscribe(cluster: Cluster, listener: Callable[[Spec], object]) -> Callable[[], None]:
    """Tells `listener` each new spec: after tasks have started, and before they are stopped.

    The spec is empty when the cluster closes. Returns a function that ends the subscription.
    """

    def unsubscribe() -> None:
        with contextlib.suppress(ValueError):
            cluster._listeners.remove(listener)

    cluster._listeners.append(listener)
    return unsubscribe
