"""What health checks cost, and the seconds from a fault until work goes on."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

import psutil
import tensorflow as tf

import psclient
from benchmarks import workloads
from benchmarks.harness import Contender, Rig, Row

_GIVE_UP_SECONDS = 25
_IDLE_SECONDS = 10


def _idle_cost(rig: Rig) -> float:
    """The share of this machine that the client and its servers use while only checks run."""
    workloads.rate(rig, "counter", 50)
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family)

    before = used()
    time.sleep(_IDLE_SECONDS)
    return 100 * (used() - before) / _IDLE_SECONDS / (os.cpu_count() or 1)


def _worker_fault(rig: Rig, strike: Callable[[psclient.LocalCluster], None]) -> float:
    """Strikes with a closure running on each worker, and times until both have run anew."""
    coordinator = rig.coordinator
    with coordinator.strategy.scope():
        begun, released = tf.Variable(0), tf.Variable(False)

    @tf.function
    def held() -> None:
        begun.assign_add(1)
        while not released:
            pass

    for _ in range(2):
        coordinator.schedule(held)
    while begun.numpy() < 2:
        time.sleep(0.01)
    began = time.perf_counter()
    strike(rig.cluster)
    released.assign(True)
    tracing = threading.Thread(target=_trace_until, args=(coordinator.done,), daemon=True)
    if strike is _freeze_while_tracing:
        tracing.start()
    coordinator.join()
    return time.perf_counter() - began


def _trace_until(done: Callable[[], bool]) -> None:
    while not done():
        tf.function(lambda: tf.constant(0), autograph=False).get_concrete_function()


def _kill(cluster: psclient.LocalCluster) -> None:
    os.kill(cluster.pid("worker", 0), signal.SIGKILL)


def _freeze(cluster: psclient.LocalCluster) -> None:
    os.kill(cluster.pid("worker", 0), signal.SIGSTOP)


def _freeze_while_tracing(cluster: psclient.LocalCluster) -> None:
    _freeze(cluster)


def _kill_both_and_restart_one(cluster: psclient.LocalCluster) -> None:
    for pid in [cluster.pid("worker", index) for index in (0, 1)]:
        os.kill(pid, signal.SIGKILL)
    _await_death(cluster, "worker")
    cluster.scale(1)


def _await_death(cluster: psclient.LocalCluster, job: str) -> None:
    with contextlib.suppress(RuntimeError):
        while cluster.pid(job, 0):
            time.sleep(0.005)


def _ps_fault(rig: Rig) -> float:
    coordinator = rig.coordinator
    with coordinator.strategy.scope():
        count = tf.Variable(0)
    step = tf.function(lambda: count.assign_add(1))
    coordinator.schedule(step).fetch()
    with tempfile.TemporaryDirectory() as directory:
        ours = isinstance(coordinator, psclient.Client)
        if ours:
            coordinator.checkpoint(directory, count=count).save()
        began = time.perf_counter()
        os.kill(rig.cluster.pid("ps", 0), signal.SIGKILL)
        with contextlib.suppress(tf.errors.OpError):
            coordinator.schedule(step)
            coordinator.join()
        if ours:
            coordinator.recover()
        coordinator.schedule(step).fetch()
        return time.perf_counter() - began


def _ready(rig: Rig) -> None:
    workloads.rate(rig, "counter", 10)


def _outcome(kind: str, restart: bool, *measure: object) -> float | str:
    with Contender(kind, restart=restart) as contender:
        contender(_ready)
        try:
            return contender(*measure, timeout=_GIVE_UP_SECONDS)  # type: ignore[arg-type]
        except concurrent.futures.TimeoutError:
            return f"still stuck after {_GIVE_UP_SECONDS} s"
        except (tf.errors.OpError, concurrent.futures.BrokenExecutor):
            return "the job is lost"


# Title, whether the cluster restarts dead tasks, the measurement, and the most seconds.
_CASES = [
    ("a worker is killed", False, (_worker_fault, _kill), None),
    ("a worker freezes", False, (_worker_fault, _freeze), 10),
    ("a worker freezes during tracing", False, (_worker_fault, _freeze_while_tracing), 10),
    ("both are killed and one returns", False, (_worker_fault, _kill_both_and_restart_one), None),
    ("the ps is killed and restarts", True, (_ps_fault,), None),
]


def run(only: str) -> Iterator[Row]:
    if only in "health checks":
        with Contender("stock") as stock, Contender("psclient") as client:
            theirs, ours = stock(_idle_cost), client(_idle_cost)
        detail = f"of the machine, idle; stock: {theirs:.2f} %"
        yield Row("health checks", ours, "%", detail, at_most=3)
    for title, restart, measure, target in _CASES:
        if only in title:
            mine, peer = (_outcome(kind, restart, *measure) for kind in ("psclient", "stock"))
            if isinstance(mine, str):
                raise RuntimeError(f"When {title}, {mine}.")
            detail = f"stock: {peer}" if isinstance(peer, str) else f"stock: {peer:.2f} s"
            yield Row(title, mine, "s", detail, at_most=target)
