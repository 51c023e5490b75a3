"""Growth of resident memory over 900,000 closures, and the client's peak for a large value."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
import psutil
import tensorflow as tf

from benchmarks import workloads
from benchmarks.harness import Contender, Rig, Row, peak_bytes, reset_peak

_LARGE_BYTES = 400_000_000


def _sizes_after(rig: Rig, count: int) -> dict[str, float]:
    fn = workloads.scalar(rig.coordinator.strategy)[0]
    for _ in range(count):
        rig.coordinator.schedule(fn)
    rig.coordinator.join()
    pids = {f"worker {i}": rig.cluster.pid("worker", i) for i in rig.cluster.spec["worker"]}
    processes = {"client": psutil.Process(), **{k: psutil.Process(pid) for k, pid in pids.items()}}
    return {name: process.memory_info().rss / 1e6 for name, process in processes.items()}


def _cost_of_a_large(rig: Rig, kind: str) -> float:
    """Returns how far the client's memory rises for one value, as a multiple of its size."""
    client, count = rig.coordinator, _LARGE_BYTES // 4
    value = None if kind == "result" else np.ones(count, "float32")
    add_up, make = tf.function(lambda x: tf.reduce_sum(x)), tf.function(lambda n: tf.fill([n], 1.0))
    before = reset_peak(os.getpid())
    if kind == "result":
        client.schedule(make, (tf.constant(count),)).fetch()
    else:
        client.schedule(add_up, (client.put(value) if kind == "put" else value,)).fetch()
    return (peak_bytes(os.getpid()) - before) / _LARGE_BYTES


def run(only: str) -> Iterator[Row]:
    with Contender("psclient") as ours:
        for kind in ("argument", "put", "result"):
            yield Row(f"a 400 MB {kind}", ours(_cost_of_a_large, kind), "×", at_most=3)
    if only == "400":
        return
    with Contender("psclient") as ours:
        early, late = ours(_sizes_after, 100_000), ours(_sizes_after, 900_000)
    for name, size in early.items():
        yield Row(name, late[name] - size, "MB", f"from {size:.0f} MB", at_most=50)
