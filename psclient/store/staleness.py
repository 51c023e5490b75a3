"""`StalenessMeter`: how many other pushes come between a step's pull and its own push."""

from __future__ import annotations

import threading
import time

_RECENT_PUSHES = 100
_RECENT_SECONDS = 60.0


class StalenessMeter:
    """The staleness of the gradients that one store has been sent lately. Any thread may use it.

    Attributes:
        pushes: How many pushes have had a gradient. A pull notes this, for `note_push`.
    """

    def __init__(self) -> None:
        self.pushes = 0
        self._recent = 0
        self._mean = self._latest = 0.0
        self._has_pace = False
        self._lock = threading.Lock()

    def note_push(self, pulled_at: int | None, has_pace: bool) -> None:
        """Counts a push of gradients, whose step last pulled when `pushes` was `pulled_at`."""
        with self._lock:
            if pulled_at is not None:
                goes_on = self._is_recent() and has_pace == self._has_pace
                self._recent = min(self._recent * goes_on + 1, _RECENT_PUSHES)
                self._mean += (self.pushes - pulled_at - self._mean) / self._recent
                self._latest, self._has_pace = time.monotonic(), has_pace
            self.pushes += 1

    def read(self) -> list[float]:
        """Returns the recent mean and whether a `Pace` applied, or nothing after a quiet minute."""
        with self._lock:
            return [self._mean, self._has_pace] if self._is_recent() else []

    def _is_recent(self) -> bool:
        return bool(self._recent) and time.monotonic() - self._latest < _RECENT_SECONDS
