"""One scheduled piece of work, as the scheduler sees it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from psclient.core.cached_values import CachedValue
from psclient.core.outcome import Failure, Outcome
from psclient.core.placement import ANYWHERE, Placement
from psclient.core.scheduler.closure_heap import ClosureHeap, Ticket


class Phase(enum.Enum):
    NEW = enum.auto()
    WAITING = enum.auto()  # for the closures that make its arguments
    QUEUED = enum.auto()
    INFLIGHT = enum.auto()
    SETTLED = enum.auto()


@dataclass
class FunctionStats:
    """What one closure of some function took, on average, in that function's latest call."""

    seconds: float | None = None
    result_bytes: int = 0
    name: str = ""


class Closure(Outcome):
    """Work for a runner, with its place in the schedule and, in the end, its outcome.

    Args:
        work: What to run. Only the runner looks inside.
        inputs: Closures whose results it needs. It holds no worker until they have settled.
        stats: Shared by all closures of one function.
        fusion_key: Closures with equal keys may share a remote call. With `None` it runs alone.
        size: The bytes of its arguments, apart from `cached_values` and `late_size`.
        cached_values: Its arguments that a worker keeps. Closures of one kin have the same.
        late_size: Gives the bytes that are known only when its inputs have settled.
        priority: The higher goes first.
        timeout: The seconds that an attempt may take.
    """

    __slots__ = (
        "__weakref__",
        "attempts",
        "cached_values",
        "dependants",
        "pending_failure",
        "home",
        "inputs",
        "fusion_key",
        "late_size",
        "line",
        "losses",
        "stats",
        "missing",
        "number",
        "phase",
        "placement",
        "priority",
        "queued_at",
        "size",
        "ticket",
        "timeout",
        "work",
        "worker",
    )

    def __init__(
        self,
        work: Any = None,
        inputs: Sequence[Closure] = (),
        stats: FunctionStats | None = None,
        fusion_key: Hashable | None = None,
        size: int = 0,
        cached_values: Sequence[CachedValue] = (),
        late_size: Callable[[], int] | None = None,
        priority: float = 0,
        placement: Placement = ANYWHERE,
        timeout: float | None = None,
    ) -> None:
        super().__init__()
        self.work = work
        self.inputs = inputs
        self.stats = stats or FunctionStats()
        self.fusion_key = fusion_key
        self.size = size
        self.cached_values = cached_values
        self.late_size = late_size
        self.priority = priority
        self.placement = placement
        self.timeout = timeout

        # The rest belongs to the schedule.
        self.phase = Phase.NEW
        self.number = -1  # its place in the order of arrival
        self.queued_at = 0.0
        self.missing = 0  # how many of its inputs have not settled
        self.dependants: list[Closure] | None = None
        self.attempts = 0
        self.losses = 0  # how many of those attempts ended with the loss of the worker
        self.line: ClosureHeap | None = None
        self.ticket: Ticket | None = None
        self.home: int | None = None  # the worker that it would rather wait for
        self.worker: int | None = None
        self.pending_failure: Failure | None = (
            None  # how it ends if its call stops without its result
        )

    @property
    def memory(self) -> float:
        """The bytes that a worker must have for it."""
        held = sum(cached.size for cached in self.cached_values) if self.cached_values else 0
        return max(self.size + held, self.placement.needs.memory or 0)
