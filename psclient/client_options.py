"""The options of a client, checked before anything is started."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from psclient import units
from psclient.variables.creation import AUTO


@dataclass(kw_only=True)
class ClientOptions:
    """The keyword arguments of `Client`, which describes them. A bad one raises here."""

    variable_partitioner: Callable[..., Sequence[int]] | str | None
    fuse: bool
    rewrite: bool
    lazy_updates: bool
    on_error: str
    max_queued: int
    max_attempts: int
    min_workers: int
    connect_timeout: float
    worker_timeout: float
    kill_timeout: float
    ps_timeout: float

    def __post_init__(self) -> None:
        partitioner = self.variable_partitioner
        if not callable(partitioner) and partitioner not in (None, AUTO):
            raise ValueError(
                f'variable_partitioner must be "auto" or a callable, not {partitioner!r}.'
            )
        if self.lazy_updates and not self.rewrite:
            raise ValueError("lazy_updates=True needs rewrite=True.")
        if self.on_error not in ("cancel", "continue"):
            raise ValueError(f'on_error must be "cancel" or "continue", not {self.on_error!r}.')
        self.max_queued = units.check_count("max_queued", self.max_queued)
        self.max_attempts = units.check_count("max_attempts", self.max_attempts)
        self.min_workers = units.check_count("min_workers", self.min_workers)
        self.connect_timeout = units.check_seconds("connect_timeout", self.connect_timeout)
        self.worker_timeout = units.check_seconds("worker_timeout", self.worker_timeout)
        self.kill_timeout = units.check_seconds("kill_timeout", self.kill_timeout)
        self.ps_timeout = units.check_seconds("ps_timeout", self.ps_timeout)
