"""Growth of resident memory from 100,000 to 1,000,000 closures whose values are dropped."""

from __future__ import annotations

from collections.abc import Iterator

import psutil

from benchmarks import workloads
from benchmarks.harness import Contender, Rig, Row


def _sizes_after(rig: Rig, count: int) -> dict[str, float]:
    fn = workloads.scalar(rig.coordinator.strategy)[0]
    for _ in range(count):
        rig.coordinator.schedule(fn)
    rig.coordinator.join()
    pids = {f"worker {i}": rig.cluster.pid("worker", i) for i in rig.cluster.spec["worker"]}
    processes = {"client": psutil.Process(), **{k: psutil.Process(pid) for k, pid in pids.items()}}
    return {name: process.memory_info().rss / 1e6 for name, process in processes.items()}


def run(only: str) -> Iterator[Row]:
    with Contender("psclient") as ours:
        early, late = ours(_sizes_after, 100_000), ours(_sizes_after, 900_000)
    for name, size in early.items():
        yield Row(name, late[name] - size, "MB", f"from {size:.0f} MB", at_most=50)
