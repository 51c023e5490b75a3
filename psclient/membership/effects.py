"""The actions that `MembershipState` asks for, and that `Membership` carries out in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from psclient.cluster.spec import Task


@dataclass(frozen=True)
class Announce:
    """Write `text` to the log and the journal. `worker` is set if it is about one worker."""

    text: str
    worker: Task | None = None
    level: Literal["info", "warning", "error"] = "info"


@dataclass(frozen=True)
class DeclareWorker:
    """Tell the queue that closures may wait for this worker, and which resources it has."""

    worker: Task
    resources: dict[str, float]


@dataclass(frozen=True)
class RetireWorker:
    """Tell the queue to fail the closures that only this worker could run."""

    worker: Task
    reason: str


@dataclass(frozen=True)
class StartSession:
    """Start the thread that sets this worker up and then gives it calls."""

    worker: Task


@dataclass(frozen=True)
class DrainSession:
    """Give this worker no more calls. With `interrupt`, stop its current call and requeue it."""

    worker: Task
    interrupt: bool


@dataclass(frozen=True)
class EndSession:
    """Stop using this worker at once, and fail whoever waits for one of its replicas."""

    worker: Task
    reason: str


@dataclass(frozen=True)
class AbortForPsFailure:
    """Fail every closure with a `ParameterServerFailureError`."""

    message: str


@dataclass(frozen=True)
class AbortForShortage:
    """Fail every closure, if there is any, with a `ClusterUnavailableError`."""

    message: str


Effect = (
    Announce
    | DeclareWorker
    | RetireWorker
    | StartSession
    | DrainSession
    | EndSession
    | AbortForPsFailure
    | AbortForShortage
)
