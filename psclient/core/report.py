"""What a runner has to say about a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class Report(NamedTuple):
    """How far a call got. Nothing of it is running any more.

    Attributes:
        results: One for each member that finished. Members run in order, so these are the first.
        error: What the next member failed with.
        interrupted: The next member was running when the call was aborted on request.
        result_bytes: The size of all the results together.
    """

    results: Sequence[Any] = ()
    error: BaseException | None = None
    interrupted: bool = False
    result_bytes: int = 0
