"""`Cluster`, as a client uses it. A chief has one too, so this needs only the standard library."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from psclient.cluster.spec import Spec, Task


@dataclass(eq=False)
class ClusterControls:
    """What a client needs of a `Cluster`, and is kept out of that class's public API.

    Attributes:
        worker_resources: The resources that each worker declares.
        ps_memory: The bytes that each ps may use, or `None` for no limit.
        replace: Kills a task's process, and asks for a new one.
    """

    worker_resources: dict[str, float]
    ps_memory: int | None
    replace: Callable[[Task], None]
    _listeners: list[Callable[[Spec], object]] = field(default_factory=list)

    def subscribe(self, listener: Callable[[Spec], object]) -> Callable[[], None]:
        """Calls `listener` with the new spec whenever the cluster is scaled or closed.

        The call comes after new tasks have started, and before old ones are stopped. The spec is
        empty when the cluster closes. Returns a function that ends the subscription.
        """

        def unsubscribe() -> None:
            with contextlib.suppress(ValueError):
                self._listeners.remove(listener)

        self._listeners.append(listener)
        return unsubscribe

    def notify(self, spec: Spec) -> None:
        for listener in self._listeners[::-1]:
            listener(spec)


class Cluster(abc.ABC):
    """A set of servers that psclient has started."""

    _controls: ClusterControls

    @property
    @abc.abstractmethod
    def spec(self) -> Spec:
        """The address of each task, as `{job: {index: "host:port"}}`."""


def controls_of(cluster: Cluster) -> ClusterControls:
    return cluster._controls
