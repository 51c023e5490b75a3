"""What the journal, the timers and the timing of input cost, against a client without them."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

from benchmarks.harness import Contender, Rig, Row
from psclient.core.journal import Journal
from psclient.values.remote_value import RemoteValue

_PAIRS = 100
# Title, whether it reads an iterator and writes to the ps, closures in a run, and one at a time.
_CASES = [
    ("a scalar", False, 1500, False),
    ("a scalar, one at a time", False, 100, True),
    ("an iterator and a ps write", True, 150, False),
]


@contextlib.contextmanager
def _without_bookkeeping() -> Iterator[None]:
    def read(value: RemoteValue, decode: Any, timeout: float | None) -> Any:
        return value._select(decode(value._closure.get(timeout)))

    with (
        mock.patch.multiple(Journal, begin=lambda *_: None, end=lambda *_: None),
        mock.patch.object(RemoteValue, "_read", read),
        mock.patch("psclient.submit.tracing.time_input", lambda flow: None),
    ):
        yield


@functools.cache
def _workload(client: Any, trains: bool, timed: bool) -> tuple[Any, tuple[Any, ...]]:
    """There is one for each value of `timed`, since the timing is part of the graph."""
    if not trains:
        return tf.function(lambda: tf.random.uniform([])), ()
    with client.strategy.scope():
        total = tf.Variable(0, dtype=tf.int64)
    numbers = iter(client.create_per_worker_dataset(tf.data.Dataset.counter))
    return tf.function(lambda numbers: total.assign_add(next(numbers))), (numbers,)


def _ratios(rig: Rig, trains: bool, count: int, one_at_a_time: bool) -> list[float]:
    """Many short runs in pairs, in alternating order, since the noise is far above the cost."""
    client = rig.coordinator

    def seconds(timed: bool) -> float:
        with contextlib.nullcontext() if timed else _without_bookkeeping():
            fn, args = _workload(client, trains, timed)
            began = time.perf_counter()
            values = (client.schedule(fn, args) for _ in range(count))
            for value in values if one_at_a_time else list(values):
                value.fetch()
            client.join()
            return time.perf_counter() - began

    orders = [(True, False), (False, True)] * (_PAIRS // 2 + 1)
    pairs = [{timed: seconds(timed) for timed in order} for order in orders][2:]
    return [pair[True] / pair[False] for pair in pairs]


def run(only: str) -> Iterator[Row]:
    with Contender("psclient") as ours:
        for title, *case in _CASES:
            if only in title:
                costs = sorted(100 * (ratio - 1) for ratio in ours(_ratios, *case))
                # The order statistics that hold the true median 95 times in 100.
                low, high = (costs[_PAIRS // 2 + side * round(_PAIRS**0.5)] for side in (-1, 1))
                detail = f"between {low:.1f} and {high:.1f}"
                yield Row(title, statistics.median(costs), "%", detail, at_most=3)
