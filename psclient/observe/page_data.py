"""What the live page draws, as JSON values. Every time in it is in seconds before now."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import tensorflow as tf

from psclient.core.journal import Journal, JournalEvent
from psclient.observe import banners, history
from psclient.observe.monitor import Monitor
from psclient.observe.ps_usage import is_plain
from psclient.observe.status import STATES, Status
from psclient.variables.entries import Entry
from psclient.variables.registry import variable_registry

_T = TypeVar("_T")
_DIAGNOSIS_SECONDS = 30.0
_IDLE_SECONDS = 10.0
_LEAST_SECONDS_SHOWN = 60
_LINES_SHOWN = 10  # of errors, of faults and of changes, each
_WORKERS_SHOWN = 64
_LANE_SECONDS = 60
_SPANS_IN_A_LANE = 500  # about one for each pixel
_VARIABLES_SHOWN = 4  # for each ps
_LEAST_SHARE = 0.001  # of the largest variable's bytes
_REST_FACTOR = 100
_LONGEST_REST_SECONDS = 5.0


class _Span(NamedTuple):
    """One call, or several that follow one another. The fields are those of a `CallRecord`."""

    began: float
    ended: float
    function: str
    ending: str


class _Lanes(NamedTuple):
    """The spans of each worker from `start` to `end`, which are times of `time.perf_counter`."""

    start: float
    end: float
    spans: dict[int, list[_Span]]


class _VariableSize(NamedTuple):
    """The bytes that one ps holds of one variable, and of its optimizers' slots."""

    name: str
    bytes: int
    slot_bytes: int


class _Rested(Generic[_T]):
    """A cached value that is computed again only after a delay in proportion to its cost."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._good_until = -math.inf

    def get(self, *, fresh: bool = False) -> _T:
        with self._lock:
            if fresh or time.monotonic() >= self._good_until:
                began = time.thread_time()
                self._value = self._make()
                rest = min(_REST_FACTOR * (time.thread_time() - began), _LONGEST_REST_SECONDS)
                self._good_until = time.monotonic() + rest
            return self._value


class PageData:
    """Makes the data for one client's page. Any thread may use it."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._lanes = _Rested(lambda: _recent_lanes(monitor.journal))
        self._bottleneck = _Rested(lambda: monitor.bottleneck(_DIAGNOSIS_SECONDS))
        self._largest = _Rested(lambda: _largest_variables(monitor.membership.strategy))

    def take(self, *, ended: bool = False) -> dict[str, Any]:
        """Returns the data of this moment. With `ended`, the client is about to close.

        "rate" has the steps, and "depth" the queued closures, of each recent second.
        "lanes" has each worker's calls as spans of `[began, ended, function, ending]`, and
        "problems" has the latest errors and faults as `[time, worker, text]`.
        """
        monitor = self._monitor
        status, faults = monitor.status(), monitor.faults()
        diagnosis = monitor.idleness(_IDLE_SECONDS) or self._bottleneck.get()
        lanes, now = self._lanes.get(fresh=ended), time.perf_counter()
        age = now - monitor.began
        seconds = min(max(math.ceil(age), _LEAST_SECONDS_SHOWN), history.SECONDS_KEPT)
        rate, depth = monitor.history.each_second(seconds)
        counts = {state: getattr(status, state) for state in STATES}
        if ended:
            messages = [banners.at_the_end(monitor, status)]
            counts["cancelled"] += status.queued + status.inflight
            counts.update(queued=0, waiting=0, inflight=0)
        else:
            messages = banners.while_running(status, faults, diagnosis)
        workers = _workers(status)
        events = monitor.journal.events
        problems = [
            event
            for kind in ("error", "fault")  # apart, so that many errors do not hide a fault
            for event in [each for each in events if each.kind == kind][-_LINES_SHOWN:]
        ]

        def ago(moment: float) -> float:
            return round(now - moment, 3)

        return {
            "ended": ended,
            "age": age,
            "banners": [banner._asdict() for banner in messages],
            "closures": counts,
            "steps": sum(monitor.journal.steps_by_worker().values()),
            "checkpoint": {
                "age": monitor.checkpoint_age(),
                "set_up": bool(monitor.checkpoints.by_directory),
            },
            **self._training(ago),
            "rate": rate,
            "depth": depth,
            "workers": workers,
            "lane_times": [ago(lanes.start), ago(lanes.end)],
            "lanes": {
                row["index"]: [
                    [ago(began), ago(end), *label]
                    for began, end, *label in lanes.spans.get(row["index"], ())
                ]
                for row in workers["rows"]
            },
            "ps": self._ps(status),
            "dynamic": {name: dataclasses.asdict(each) for name, each in status.tables.items()},
            "errors": self._errors(ago),
            "events": self._cluster_events(events, ago),
            "problems": [[ago(e.ended), e.worker, e.text] for e in problems],
        }

    def _training(self, ago: Callable[[float], float]) -> dict[str, Any]:
        record = self._monitor.training
        epoch = record.epoch
        curves = {
            # JSON has no NaN or infinity, so those are sent as text.
            name: [[ago(at), y if math.isfinite(y) else str(y)] for at, y in curve.points]
            for name, curve in record.curves.copy().items()
            if curve.points
        }
        return {
            "epoch": epoch and {**epoch._asdict(), "seconds_left": record.seconds_left()},
            "curves": [*curves.items()],
        }

    def _ps(self, status: Status) -> list[dict[str, Any]]:
        usage, largest, rows = self._monitor.recent_ps_usage(), self._largest.get(), []
        for index, ps in status.ps.items():
            row = {"index": index, **dataclasses.asdict(ps), "usage": None}
            row["plain"] = is_plain(self._monitor.membership, index)
            row["largest"] = [each._asdict() for each in largest.get(index, ())]
            if used := usage.get(index):
                row["usage"] = {
                    "memory": used.totals.memory,
                    "memory_limit": used.totals.memory_limit,
                    "cpu": used.cpu,
                    "cores": used.totals.cores,
                    "received": used.received,
                    "sent": used.sent,
                }
            rows.append(row)
        return rows

    def _errors(self, ago: Callable[[float], float]) -> dict[str, Any]:
        """Returns the latest groups of errors, in an order that their repeats do not change."""
        errors = self._monitor.journal.errors
        total, groups = errors.total, errors.latest(_LINES_SHOWN)
        lines = [
            {
                "key": group.first,
                "text": group.text,
                "count": group.errors,
                "workers": sorted(group.workers),
                "ago": ago(group.last),
            }
            for group in sorted(groups, key=lambda group: -group.first)
        ]
        return {"lines": lines, "more": max(0, total - sum(group.errors for group in groups))}

    def _cluster_events(
        self, events: list[JournalEvent], ago: Callable[[float], float]
    ) -> dict[str, Any]:
        """Returns the latest faults and changes, without the workers that joined at the start."""
        faults = [event for event in events if event.kind == "fault"]
        changes = [e for e in events if e.kind == "change" and e.ended > self._monitor.began]
        shown = [*faults[-_LINES_SHOWN:], *changes[-_LINES_SHOWN:]]
        lines = [
            {"key": event.ended, "text": event.text, "kind": event.kind, "ago": ago(event.ended)}
            for event in sorted(shown, key=lambda event: -event.ended)
        ]
        return {"lines": lines, "more": len(faults) + len(changes) - len(shown)}


def _workers(status: Status) -> dict[str, Any]:
    """Returns the workers' totals, and some rows. Those that are lost or slow have one first."""
    workers = status.workers
    by_concern = sorted(workers, key=lambda i: (workers[i].state == "live", workers[i].rate))
    working = [worker for worker in workers.values() if worker.state in ("live", "draining")]
    fields = "address", "state", "steps", "rate", "function"
    return {
        "count": len(workers),
        "live": len(working),
        "lost": sum(worker.state == "lost" for worker in workers.values()),
        "rate": sum(worker.rate for worker in working),
        "rows": [
            {"index": index, **{name: getattr(workers[index], name) for name in fields}}
            for index in sorted(by_concern[:_WORKERS_SHOWN])
        ],
    }


def _recent_lanes(journal: Journal) -> _Lanes:
    """Returns the lanes of the last minute, or of as much of it as the journal still has.

    Each worker's calls are merged into as few spans as the page's timeline can show.
    """
    now = time.perf_counter()
    start = max(now - _LANE_SECONDS, journal.complete_since())
    finest = (now - start) / _SPANS_IN_A_LANE
    lanes = collections.defaultdict[int, list[_Span]](list)
    for call in journal.since(start):
        spans = lanes[call.worker]
        if spans:
            began, ended, function, ending = spans[-1]
            looks_alike = function == call.function or call.ended - began < finest
            if looks_alike and ending == call.ending and call.began - ended < finest:
                spans[-1] = _Span(began, call.ended, function, ending)
                continue
        spans.append(_Span(call.began, call.ended, call.function, call.ending))
    return _Lanes(start, now, dict(lanes))


def _largest_variables(strategy: tf.distribute.Strategy) -> dict[int, list[_VariableSize]]:
    """Returns the largest few variables of `strategy` on each ps, by index, the largest first."""

    def bytes_by_ps(*entries: Entry) -> collections.Counter[int]:
        sizes = collections.Counter[int]()
        for part in (part for entry in entries for part in entry.parts):
            if part.task.job == "ps" and part.strategy is strategy:
                sizes[part.task.index] += part.bytes
        return sizes

    slots_of: dict[Entry, list[Entry]] = {}
    for entry in variable_registry().entries():
        with contextlib.suppress(RuntimeError):  # another thread is adding a slot to it
            slots_of[entry] = list(entry.slots)
    every_slot = {slot for slots in slots_of.values() for slot in slots}
    found = collections.defaultdict[int, list[_VariableSize]](list)
    for entry, slots in slots_of.items():
        if entry not in every_slot:
            slot_bytes = bytes_by_ps(*slots)
            for index, size in bytes_by_ps(entry).items():
                found[index].append(_VariableSize(entry.name, size, slot_bytes[index]))
    return {index: _largest_few(sizes) for index, sizes in found.items()}


def _largest_few(sizes: list[_VariableSize]) -> list[_VariableSize]:
    sizes = sorted(sizes, key=lambda size: -size.bytes - size.slot_bytes)[:_VARIABLES_SHOWN]
    return [size for size in sizes if size.bytes >= _LEAST_SHARE * sizes[0].bytes]
