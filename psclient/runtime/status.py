"""A snapshot of what the client is doing."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerStatus:
    """One worker.

    Attributes:
        address: Its "host:port".
        state: `"live"`, `"draining"` (finishing its last call), or `"lost"` (not reachable now,
            or not yet; it is admitted when it answers).
        resources: Its GPUs, and what it was declared with.
        memory_used: The bytes of the values that it holds, and of its running call's quota.
    """

    address: str
    state: str
    resources: dict[str, float]
    memory_used: int


@dataclass(frozen=True)
class Status:
    """What `Client.status` returns.

    Attributes:
        queued: Closures that await dispatch, including those that wait for an argument.
        inflight: Closures in the calls that are running.
        workers: Each worker, by task index.
    """

    queued: int
    inflight: int
    workers: dict[int, WorkerStatus]
