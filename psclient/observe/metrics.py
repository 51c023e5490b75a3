"""Presents a client's `Status`, and what its ps tasks use, as Prometheus metrics."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily as Total
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from psclient.observe.monitor import Monitor
from psclient.observe.status import STATES


class StatusCollector(Collector):
    """A Prometheus collector that takes a new `Status` at each scrape, so the two always agree."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        status = self._monitor.status()
        counts = {state: getattr(status, state) for state in STATES}
        unsettled = {state: counts.pop(state) for state in STATES[:3]}
        separate = {"ready": unsettled.pop("queued") - status.waiting, **unsettled}
        text = "Closures that have not ended. Each is in exactly one state."
        yield _family(Gauge, "unsettled_closures", text, "state", separate)
        yield _family(Total, "closures_ended", "Closures that have ended.", "state", counts)
        timers = dataclasses.asdict(status.timers)
        yield _family(Total, "seconds", "Time spent, summed over threads.", "activity", timers)
        for kind, name, text in _TABLE_METRICS if status.tables else ():
            by_table = {table: getattr(each, name) for table, each in status.tables.items()}
            yield _family(kind, f"table_{name}", text, "table", by_table)
        for kind, job, name, text, read in _TASK_METRICS:
            tasks: Mapping[int, Any] = status.workers if job == "worker" else status.ps
            values = {index: read(task) for index, task in tasks.items()}
            yield _family(kind, f"{job}_{name}", text, job, values)
        usage = self._monitor.recent_ps_usage()
        for kind, name, text, field in _USAGE_METRICS if usage else ():
            values = {index: getattr(used.totals, field) for index, used in usage.items()}
            yield _family(kind, f"ps_{name}", text, "ps", values)
        if status.staleness is not None:
            text = "Other updates between a step's pull and its push, as a recent mean."
            yield Gauge("psclient_gradient_staleness", text, status.staleness)
        if (age := self._monitor.checkpoint_age()) is not None:
            yield Gauge("psclient_checkpoint_age_seconds", "The newest checkpoint's age.", age)


_TABLE_METRICS = [
    (Gauge, "rows", "Ids that have a row in the dynamic table."),
    (Gauge, "capacity", "The most ids that it holds."),
    (Total, "admissions", "Ids that have been given a row."),
    (Total, "evictions", "Rows that have made way for other ids."),
]
_USAGE_METRICS = [
    (Gauge, "memory_bytes", "The RAM that the ps's process uses.", "memory"),
    (Gauge, "cores", "The cores that it has.", "cores"),
    (Total, "cpu_seconds", "The CPU time that it has used.", "cpu_seconds"),
    (Total, "received_bytes", "What its connections have received.", "received"),
    (Total, "sent_bytes", "What its connections have sent.", "sent"),
]
# Each row has a metric's type, job, name and help text, and reads it from one task's status.
_TASK_METRICS: list[tuple[type, str, str, str, Callable[[Any], float]]] = [
    (Gauge, "worker", "up", "Whether the worker is reachable.", lambda w: w.state != "lost"),
    (Total, "worker", "steps", "Steps that the worker has finished.", lambda w: w.steps),
    (Gauge, "worker", "memory_bytes", "Held values and quota.", lambda w: w.memory_used),
    (Gauge, "ps", "up", "Whether the ps is in use.", lambda ps: ps.state != "lost"),
    (Gauge, "ps", "variables", "Variables on the ps.", lambda ps: ps.variables),
    (Gauge, "ps", "bytes", "The size of those variables.", lambda ps: ps.bytes),
]


def _family(kind: type, name: str, text: str, label: str, values: Mapping[Any, float]) -> Metric:
    """Returns one metric, with a sample for each entry of `values`, whose key is its `label`."""
    family = kind(f"psclient_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
