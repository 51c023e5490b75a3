"""The report with which a runner tells the queue how a call ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class CallReport(NamedTuple):
    """Says how far a call got. Nothing of the call still runs, unless its worker was lost.

    Attributes:
        results: One for each closure that finished. Closures run in order, so these are the first.
        error: What the next closure failed with.
        interrupted: Whether the next closure was running when the call was stopped on request.
        lost: Which worker was lost during the call, and how. Any of the closures may have run.
        result_bytes: The size of all the results together.
        steps: For a closure of many steps, how many this call finished. Otherwise `None`.
        has_more_steps: Whether that closure has steps left. It is then queued again, and prefers
            the same worker.
        seconds: How long the steps took, without the round trip, if the runner can tell.
        input_seconds: How much of that time they waited for iterators.
        traffic: About how many bytes one step moved to and from each other task.
        whole_tables: The bytes that one step read and wrote of each table that it used whole.
        loop_turns: For each loop of the step that reads an iterator, its turns in all the results.
    """

    results: Sequence[Any] = ()
    error: BaseException | None = None
    interrupted: bool = False
    lost: str | None = None
    result_bytes: int = 0
    steps: int | None = None
    has_more_steps: bool = False
    seconds: float | None = None
    input_seconds: float = 0.0
    traffic: Mapping[Any, int] = {}
    whole_tables: Mapping[str, int] = {}
    loop_turns: Sequence[int] = ()
