"""Time from a closure's error to silence, with an endless loop of ps writes on the other worker."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

import psclient
from benchmarks.harness import Contender, Rig, Row

_TRIALS = 40


@functools.cache
def _functions(strategy: tf.distribute.Strategy) -> tuple[Any, Any, Any]:
    with strategy.scope():
        writes = tf.Variable(0, dtype=tf.int64)

    @tf.function
    def spin() -> None:
        while writes.assign_add(1) > 0:
            pass

    @tf.function
    def fail() -> None:
        tf.debugging.assert_negative(tf.random.uniform([]))

    return writes, spin, fail


def start_spinning(client: psclient.Client) -> psclient.RemoteValue:
    writes, spin, _ = _functions(client.strategy)
    before = writes.numpy()
    value = client.schedule(spin)
    while writes.numpy() == before:
        time.sleep(0.002)
    return value


def _milliseconds(rig: Rig) -> float:
    """From scheduling the bad closure, which is before its error, until `join` has raised."""
    client = rig.coordinator
    *_, fail = _functions(client.strategy)
    start_spinning(client)
    began = time.perf_counter()
    client.schedule(fail)
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        client.join()
    return 1000 * (time.perf_counter() - began)


def run(only: str) -> Iterator[Row]:
    with Contender("psclient") as ours:
        times = [ours(_milliseconds) for _ in range(_TRIALS + 1)][1:]
    detail = f"worst of {_TRIALS}: {max(times):.0f} ms"
    yield Row("error to silence, median", statistics.median(times), "ms", detail, at_most=50)
