"""What the live page draws, as JSON values. Every time in it is in seconds before now."""

from __future__ import annotations

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from psclient.core.journal import JournalEvent
from psclient.observe import banners, history
from psclient.observe.lanes import recent_lanes
from psclient.observe.largest import largest_variables
from psclient.observe.monitor import Monitor
from psclient.observe.status import STATES, Status
from psclient.variables.registry import variable_registry

_T = TypeVar("_T")
_DIAGNOSIS_SECONDS = 30.0
_IDLE_SECONDS = 10.0
_LEAST_SECONDS_SHOWN = 60
_LINES_SHOWN = 10  # of errors, of faults and of changes, each
_WORKERS_SHOWN = 64
_REST_FACTOR = 100
_LONGEST_REST_SECONDS = 5.0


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
        self._lanes = _Rested(lambda: recent_lanes(monitor.journal))
        self._bottleneck = _Rested(lambda: monitor.bottleneck(_DIAGNOSIS_SECONDS))
        self._largest = _Rested(
            lambda: largest_variables(variable_registry(), monitor.membership.strategy)
        )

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
            row["plain"] = self._monitor.ps_usage.is_plain(index)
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
