"""Presents a client's `Status` as Prometheus metrics."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily as Total
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from psclient.observe.status import STATES, Status


class StatusCollector(Collector):
    """A Prometheus collector that takes a new `Status` at each scrape, so the two always agree."""

    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        counts = {state: getattr(status, state) for state in STATES}
        unsettled = {state: counts.pop(state) for state in STATES[:3]}
        yield _family(Gauge, "closures", "Closures that have not ended.", "state", unsettled)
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


_TABLE_METRICS = [
    (Gauge, "rows", "Ids that have a row in the dynamic table."),
    (Gauge, "capacity", "The most ids that it holds."),
    (Total, "admissions", "Ids that have been given a row."),
    (Total, "evictions", "Rows that have made way for other ids."),
]
# Each row has a metric's type, job, name and help text, and reads it from one task's status.
_TASK_METRICS: list[tuple[type, str, str, str, Callable[[Any], float]]] = [
    (Gauge, "worker", "up", "Whether the worker is reachable.", lambda w: w.state != "lost"),
    (Total, "worker", "steps", "Steps that the worker has finished.", lambda w: w.steps),
    (Gauge, "worker", "memory_bytes", "Held values and quota.", lambda w: w.memory_used),
    (Gauge, "ps", "up", "Whether the ps is reachable.", lambda ps: ps.state != "lost"),
    (Gauge, "ps", "variables", "Variables on the ps.", lambda ps: ps.variables),
    (Gauge, "ps", "bytes", "The size of those variables.", lambda ps: ps.bytes),
]


def _family(kind: type, name: str, text: str, label: str, values: Mapping[Any, float]) -> Metric:
    """Returns one metric, with a sample for each entry of `values`, whose key is its `label`."""
    family = kind(f"psclient_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
