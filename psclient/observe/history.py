"""Counts of steps and of queued closures, taken once a second.

The journal cannot give these. It keeps a fixed number of calls, which a fast job makes in a few
seconds, and it gets no record while nothing runs.
"""

from __future__ import annotations

import bisect
import collections
import threading
import time
from typing import NamedTuple

from psclient import background
from psclient.core.queue import CoordinatedClosureQueue

SECONDS_KEPT = 600
_RATE_SECONDS = 10
_SMOOTHING_SECONDS = 3  # steps are counted in bursts, as calls end


class _Sample(NamedTuple):
    """The counts of finished steps and queued closures at one moment."""

    at: float  # by `time.perf_counter`
    steps: int
    queued: int


class History:
    """Samples one queue on a thread of its own, until `close`. It takes no lock."""

    def __init__(self, queue: CoordinatedClosureQueue) -> None:
        self._queue = queue
        self._closed = threading.Event()
        began = queue.journal.began
        self._samples = collections.deque([_Sample(began, 0, 0)], maxlen=SECONDS_KEPT + 10)
        self._steps_by_worker = collections.deque[tuple[float, dict[int, int]]](
            [(began, {})], maxlen=_RATE_SECONDS
        )
        background.thread("history", self._loop).start()

    def close(self) -> None:
        self._closed.set()

    def rates(self) -> dict[int, float]:
        """Returns each worker's steps a second, over about the last 10 s."""
        then, before = self._steps_by_worker[0]
        steps, seconds = self._queue.journal.steps_by_worker(), time.perf_counter() - then
        return {worker: (n - before.get(worker, 0)) / seconds for worker, n in steps.items()}

    def each_second(self, seconds: int) -> tuple[list[float], list[int]]:
        """Returns the steps a second, and the queued closures, in each of the last `seconds`."""
        samples = [*self._samples.copy(), self._sample(self._queue.journal.steps_by_worker())]
        times = [sample.at for sample in samples]

        def latest_by(moment: float) -> _Sample:
            return samples[max(0, bisect.bisect_right(times, moment) - 1)]

        rates, queued = [], []
        for ago in reversed(range(seconds)):
            last = latest_by(times[-1] - ago)
            first = latest_by(last.at - _SMOOTHING_SECONDS + 0.5)
            rates.append(round((last.steps - first.steps) / (last.at - first.at or 1), 2))
            queued.append(last.queued)
        return rates, queued

    def _loop(self) -> None:
        while not self._closed.wait(1):
            sample = self._sample(steps := self._queue.journal.steps_by_worker())
            self._samples.append(sample)
            self._steps_by_worker.append((sample.at, steps))

    def _sample(self, steps: dict[int, int]) -> _Sample:
        return _Sample(time.perf_counter(), sum(steps.values()), self._queue.dispatcher.queued)
