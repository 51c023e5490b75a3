"""The record of recent calls and events, which the status, dashboard and timeline read."""

from __future__ import annotations

import collections
import itertools
import math
import re
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from psclient.core.closure import Closure
from psclient.core.outcome import CallReport

_CALLS_KEPT = 20_000
_EVENTS_KEPT = 1_000  # of each kind, so that many of one kind do not push out the others
_EVENT_KINDS = "error", "fault", "change", "cancellation", "trace"
_GROUPS_KEPT = 100
_LONGEST_EVENT = 2_000
_LONGEST_ERROR = 20_000
_NUMBER = re.compile(r"\d+")


class CallRecord(NamedTuple):
    """The journal's record of one call. Times are those of `time.perf_counter`.

    Attributes:
        queued: How many closures were still queued when it began.
        closures: How many closures it took.
        ending: "running", "finished", "failed", "cancelled" or "lost".
        work: How many seconds its steps took, without the round trip, if the runner can tell.
        input: How many of those seconds they waited for an iterator.
        traffic: About how many bytes one step moves, for each other task.
        whole_tables: The bytes that one step reads and writes of each table that it uses whole.
    """

    worker: int
    function: str
    began: float
    ended: float
    queued: int
    closures: int
    ending: str = "running"
    steps: int = 0
    work: float | None = None
    input: float = 0.0
    traffic: Mapping[Hashable, int] = {}
    whole_tables: Mapping[str, int] = {}

    @property
    def seconds(self) -> float:
        return self.ended - self.began


class JournalEvent(NamedTuple):
    """The journal's record of something other than a call.

    Attributes:
        kind: "error", "fault", "change" (of the cluster), "cancellation" or "trace".
        worker: The worker that it concerns, if any.
    """

    kind: str
    text: str
    worker: int | None
    began: float
    ended: float


@dataclass
class WorkerTotals:
    """One worker's totals since the journal began. Only that worker's thread adds to them.

    Attributes:
        queueing: The seconds that its closures spent in the queue.
        execution: The seconds that its calls took.
        running: Its call in progress, or `None` between calls.
        last_error: The text of its latest "error" or "fault" event.
    """

    steps: int = 0
    queueing: float = 0.0
    execution: float = 0.0
    running: CallRecord | None = None
    last_error: str | None = None


class ErrorGroup(NamedTuple):
    """Errors of one function whose messages differ at most in their numbers.

    Attributes:
        text: The first of those messages.
        first: When that came, by `time.perf_counter`.
        last: When the latest came.
    """

    text: str
    errors: int
    workers: frozenset[int]
    first: float
    last: float


class ErrorGroups:
    """Counts errors by kind, so that one which repeats does not hide the others.

    It keeps the groups that had an error most recently. Any thread may use it.

    Attributes:
        total: How many errors there have been, including those of groups that are no longer kept.
    """

    def __init__(self) -> None:
        self.total = 0
        self._groups: dict[tuple[str, str], ErrorGroup] = {}  # the most recent last
        self._lock = threading.Lock()  # no other is taken under it

    def add(self, function: str, text: str, worker: int | None, now: float) -> None:
        key = function, _NUMBER.sub("0", text)
        with self._lock:
            old = self._groups.pop(key, None) or ErrorGroup(text, 0, frozenset(), now, now)
            workers = old.workers if worker is None else old.workers | {worker}
            self._groups[key] = old._replace(errors=old.errors + 1, workers=workers, last=now)
            self.total += 1
            if len(self._groups) > _GROUPS_KEPT:
                del self._groups[next(iter(self._groups))]

    def latest(self, count: int) -> list[ErrorGroup]:
        """Returns up to `count` groups, the one with the most recent error first."""
        with self._lock:
            return list(self._groups.values())[::-1][:count]


class Journal:
    """Records recent calls and events in a fixed amount of memory.

    To stay cheap it is written once for each call, not for each closure, and only an error takes a
    lock.

    Attributes:
        errors: The closures' errors, with their repeats counted.
        tracing: The total seconds spent tracing functions.
        fetching: The total seconds spent fetching results.
    """

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.calls: collections.deque[CallRecord] = collections.deque(maxlen=_CALLS_KEPT)
        self.errors = ErrorGroups()
        self._events = {
            kind: collections.deque[JournalEvent](maxlen=_EVENTS_KEPT) for kind in _EVENT_KINDS
        }
        self.worker_totals: collections.defaultdict[int, WorkerTotals] = collections.defaultdict(
            WorkerTotals
        )
        self.tracing = 0.0
        self.fetching = 0.0

    @property
    def events(self) -> list[JournalEvent]:
        """The events of all kinds, the oldest first."""
        kept = [events.copy() for events in self._events.values()]
        return sorted(itertools.chain(*kept), key=lambda event: event.ended)

    def begin(self, worker: int, call: Sequence[Closure], queued: int) -> CallRecord:
        """Records that a call has begun, with `queued` closures still queued."""
        now, totals = time.perf_counter(), self.worker_totals[worker]
        # The closures were neighbours in the queue, so the first and the last give a fair mean.
        totals.queueing += len(call) * (now - (call[0].queued_at + call[-1].queued_at) / 2)
        totals.running = CallRecord(worker, call[0].stats.name, now, now, queued, len(call))
        return totals.running

    def end(self, begun: CallRecord, call: Sequence[Closure], report: CallReport) -> None:
        """Records how a call ended. `begun` is what `begin` returned for it."""
        now, totals = time.perf_counter(), self.worker_totals[begun.worker]
        steps = len(report.results) if report.steps is None else report.steps
        stopped = call[len(report.results) :]
        ending = "finished"
        if report.lost:
            ending = "lost"
        elif report.interrupted or any(closure.pending_failure for closure in stopped):
            ending = "cancelled"
        elif report.error:
            ending = "failed"
            self.note_error(begun.function, report.error, begun.worker)
        for closure in stopped:
            closure.queued_at = now
        totals.steps += steps
        totals.execution += now - begun.began
        totals.running = None
        worker, function, began, _, queued, closures = begun[:6]
        details = ending, steps, report.seconds, report.input_seconds, report.traffic
        self.calls.append(
            CallRecord(
                worker, function, began, now, queued, closures, *details, report.whole_tables
            )
        )

    def note_event(
        self, kind: str, text: str, worker: int | None = None, began: float | None = None
    ) -> None:
        """Records an event that ends now. `JournalEvent` lists the kinds."""
        now = time.perf_counter()
        event = JournalEvent(kind, shorten(text, _LONGEST_EVENT), worker, began or now, now)
        self._events[kind].append(event)
        if worker is not None and kind in ("error", "fault"):
            self.worker_totals[worker].last_error = shorten(text, _LONGEST_ERROR)

    def note_error(self, function: str, error: BaseException, worker: int | None) -> None:
        """Records that a closure of `function` failed."""
        text = f"{function}: {type(error).__name__}: {error}"
        self.errors.add(function, shorten(text, _LONGEST_ERROR), worker, time.perf_counter())
        self.note_event("error", text, worker)

    def note_trace(self, function: str, began: float) -> None:
        """Records that `function` was traced, from `began` until now."""
        self.tracing += time.perf_counter() - began
        self.note_event("trace", function, began=began)

    def steps_by_worker(self) -> dict[int, int]:
        """Returns how many steps each worker has finished."""
        return {worker: totals.steps for worker, totals in self.worker_totals.copy().items()}

    def complete_since(self) -> float:
        """Returns the moment from which no call has been dropped. It is `-inf` if none has."""
        return self.calls[0].ended if len(self.calls) == _CALLS_KEPT else -math.inf

    def last_ran(self) -> float | None:
        """Returns the last moment at which a call was running, or `None` if none ever has."""
        if any(totals.running for totals in self.worker_totals.copy().values()):
            return time.perf_counter()
        return self.calls[-1].ended if self.calls else None

    def since(self, moment: float) -> list[CallRecord]:
        """Returns the calls that ended after `moment`, and then those that are running."""
        now, recent = time.perf_counter(), []
        for call in reversed(self.calls.copy()):
            if call.ended < moment:
                break
            recent.append(call)
        running = [totals.running for totals in self.worker_totals.copy().values()]
        return [*recent[::-1], *(call._replace(ended=now) for call in running if call)]


def shorten(text: str, limit: int) -> str:
    """Keeps `limit` characters from the two ends of a long text, and says what it has left out."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
