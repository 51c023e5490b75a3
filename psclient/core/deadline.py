"""One timeout spread over several waits."""

from __future__ import annotations

import math
import time


class Deadline:
    """The moment `timeout` seconds from now; never, if `timeout` is `None`."""

    def __init__(self, timeout: float | None) -> None:
        self._at = None if timeout is None or math.isinf(timeout) else time.monotonic() + timeout

    def remaining(self) -> float | None:
        return None if self._at is None else max(0.0, self._at - time.monotonic())

    def passed(self) -> bool:
        return self.remaining() == 0
