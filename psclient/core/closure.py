"""One scheduled piece of work, as the scheduler sees it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from psclient.core.cached_values import Blob
from psclient.core.outcome import Failure, Outcome
from psclient.core.placement import ANYWHERE, Placement
from psclient.core.scheduler.closure_heap import Line, Ticket


class Phase(enum.Enum):
    NEW = enum.auto()
    WAITING = enum.auto()  # for the closures that make its arguments
    QUEUED = enum.auto()
    INFLIGHT = enum.auto()
    SETTLED = enum.auto()


@dataclass
class Meter:
    """What one closure of some function took, on average, in that function's latest call."""

    seconds: float | None = None
    result_bytes: int = 0
    name: str = ""


class Closure(Outcome):
    """Work for a runner, with its place in the schedule and, in the end, its outcome.

    Args:
        work: What to run. Only the runner looks inside.
        inputs: Closures whose results it needs. It holds no worker until they have settled.
        meter: Shared by all closures of one function.
        kin: Closures with equal `kin` may share a remote call. With `None` it runs alone.
        size: The bytes of its arguments, apart from `blobs` and `late_size`.
        blobs: Its arguments that a worker keeps. Closures of one kin have the same.
        late_size: Gives the bytes that are known only when its inputs have settled.
        priority: The higher goes first.
        timeout: The seconds that an attempt may take.
    """

    __slots__ = (
        "__weakref__",
        "attempts",
        "blobs",
        "dependants",
        "doom",
        "home",
        "inputs",
        "kin",
        "late_size",
        "line",
        "losses",
        "meter",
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
        meter: Meter | None = None,
        kin: Hashable | None = None,
        size: int = 0,
        blobs: Sequence[Blob] = (),
        late_size: Callable[[], int] | None = None,
        priority: float = 0,
        placement: Placement = ANYWHERE,
        timeout: float | None = None,
    ) -> None:
        super().__init__()
        self.work = work
        self.inputs = inputs
        self.meter = meter or Meter()
        self.kin = kin
        self.size = size
        self.blobs = blobs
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
        self.line: Line | None = None
        self.ticket: Ticket | None = None
        self.home: int | None = None  # the worker that it would rather wait for
        self.worker: int | None = None
        self.doom: Failure | None = None  # how it ends if its call stops without its result

    @property
    def memory(self) -> float:
        """The bytes that a worker must have for it."""
        held = sum(blob.size for blob in self.blobs) if self.blobs else 0
        return max(self.size + held, self.placement.needs.memory or 0)
