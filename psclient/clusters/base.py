"""What every kind of cluster has in common."""

from __future__ import annotations

import abc
from typing import TypeVar

from psclient.clusters.spec import Spec

_Self = TypeVar("_Self", bound="Cluster")


class Cluster(abc.ABC):
    """Servers that psclient has started. Leaving `with` ends them."""

    @property
    @abc.abstractmethod
    def spec(self) -> Spec:
        """The address of each task, as `{job: {index: "host:port"}}`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends every task. It may be called again."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
