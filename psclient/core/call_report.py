"""What a runner has to say about a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class CallReport(NamedTuple):
    """How far a call got. Nothing of it is running any more, unless its worker is lost.

    Attributes:
        results: One for each member that finished. Members run in order, so these are the first.
        error: What the next member failed with.
        interrupted: The next member was running when the call was aborted on request.
        lost: Which worker was lost during the call, and how. Any member may have run.
        steps: For a closure that is a long job of many steps, how many this call completed.
        more: That job has further steps. It goes back to the queue, for the same worker.
        result_bytes: The size of all the results together.
        seconds: How long they took, without the round trip, if the runner can tell.
        input_seconds: How much of that they waited for iterators.
        traffic: About how many bytes each moved, for each other task.
    """

    results: Sequence[Any] = ()
    error: BaseException | None = None
    interrupted: bool = False
    lost: str | None = None
    result_bytes: int = 0
    steps: int | None = None
    more: bool = False
    seconds: float | None = None
    input_seconds: float = 0.0
    traffic: Mapping[Any, int] = {}
