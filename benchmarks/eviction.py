"""How soon an evicted worker's call ends on the ps, and what each eviction leaves there."""

from __future__ import annotations

import os
import signal
import statistics
import time
from collections.abc import Iterator

import psutil
import tensorflow as tf

from benchmarks.harness import RUNS, Contender, Rig, Row
from psclient.clusters.spec import Task

_WORKER = Task("worker", 0)
_WARM_UP_EVICTIONS = 20
_EVICTIONS = 60


def _evict(rig: Rig) -> None:
    """Evicts a worker at once, without the seconds that the probes would take."""
    membership = rig.coordinator._membership
    membership.evict(membership.members[_WORKER].channel, "is being measured")


def _seconds_to_free_a_lock(rig: Rig) -> float:
    """Times from the eviction of a frozen worker until the critical section it held is free."""
    client = rig.coordinator
    with client.strategy.scope():
        entered = tf.Variable(False)
    with tf.device(entered.device):
        section = tf.CriticalSection()

    def stay() -> tf.Tensor:
        entered.assign(True)
        while entered:
            pass
        return tf.constant(0)

    hold = tf.function(lambda: section.execute(tf.function(stay)))
    samples = []
    for _ in range(RUNS):
        client.schedule(hold, worker=_WORKER.index)
        while not entered.numpy():
            time.sleep(0.01)
        pid = rig.cluster.pid(*_WORKER)
        os.kill(pid, signal.SIGSTOP)
        began = time.perf_counter()
        _evict(rig)
        with tf.device(entered.device):
            section.execute(lambda: entered.assign(False))
        samples.append(time.perf_counter() - began)
        client.cancel_all()
        os.kill(pid, signal.SIGCONT)
    return statistics.median(samples)


def _growth_of_the_ps(rig: Rig) -> tuple[float, float]:
    """Returns the kilobytes and the threads that the ps gains for each eviction."""
    client, ps = rig.coordinator, psutil.Process(rig.cluster.pid("ps", 0))
    with client.strategy.scope():
        count = tf.Variable(0)
    step = tf.function(lambda: count.assign_add(1))

    def sizes_after(evictions: int) -> tuple[float, int]:
        for _ in range(evictions):
            client.schedule(step, worker=_WORKER.index).fetch()
            _evict(rig)
        client.schedule(step, worker=_WORKER.index).fetch()
        return ps.memory_info().rss / 1e3, ps.num_threads()

    early, late = sizes_after(_WARM_UP_EVICTIONS), sizes_after(_EVICTIONS)
    return (late[0] - early[0]) / _EVICTIONS, (late[1] - early[1]) / _EVICTIONS


def run(only: str) -> Iterator[Row]:
    with Contender("psclient") as ours:
        if only in "its lock is free":
            seconds = ours(_seconds_to_free_a_lock)
            yield Row("its lock is free", seconds, "s", "after the eviction", at_most=0.5)
        if only in "growth of the ps":
            kilobytes, threads = ours(_growth_of_the_ps)
            yield Row("growth of the ps: memory", kilobytes, "kB", "for each eviction")
            yield Row("growth of the ps: threads", threads, "", "for each eviction", at_most=0.1)
