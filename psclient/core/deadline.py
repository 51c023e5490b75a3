"""A deadline, which lets several waits share one timeout."""

from __future__ import annotations

import math
import time

from psclient import units


class Deadline:
    """The moment `timeout` seconds from now. It never comes if `timeout` is `None` or infinite.

    Raises:
        ValueError: `timeout` is not a number.
    """

    def __init__(self, timeout: float | None) -> None:
        seconds = math.inf if timeout is None else units.to_seconds("timeout", timeout)
        self._at = None if seconds == math.inf else time.monotonic() + seconds

    def remaining(self) -> float | None:
        """Returns the seconds left, which are never negative, or `None` if there is no limit."""
        return None if self._at is None else max(0.0, self._at - time.monotonic())

    def passed(self) -> bool:
        return self.remaining() == 0
