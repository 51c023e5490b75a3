"""One scheduled piece of work, as the scheduler sees it."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from psclient.core.outcome import Failure, Outcome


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


class Closure(Outcome):
    """Work for a runner, with its place in the schedule and, in the end, its outcome.

    Args:
        work: What to run. Only the runner looks inside.
        inputs: Closures whose results it needs. It holds no worker until they have settled.
        meter: Shared by all closures of one function.
        kin: Closures with equal `kin` may share a remote call. With `None` it runs alone.
        size: The bytes of its arguments, apart from `inputs`.
    """

    __slots__ = (
        "attempts",
        "dependants",
        "doom",
        "inputs",
        "kin",
        "losses",
        "meter",
        "missing",
        "number",
        "phase",
        "prefer",
        "size",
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
    ) -> None:
        super().__init__()
        self.work = work
        self.inputs = inputs
        self.meter = meter or Meter()
        self.kin = kin
        self.size = size

        # The rest belongs to the schedule.
        self.phase = Phase.NEW
        self.number = -1  # its place in the order of arrival
        self.missing = 0  # how many of its inputs have not settled
        self.dependants: list[Closure] | None = None
        self.attempts = 0
        self.losses = 0  # how many of those attempts ended with the loss of the worker
        self.prefer: int | None = None  # the worker that it waits for, while that one is attached
        self.worker: int | None = None
        self.doom: Failure | None = None  # how it ends if its call stops without its result
