"""Cancelling one closure, the client's cost with many workers, and the queue's at scale."""

from __future__ import annotations

import functools
import statistics
import threading
import time
from collections.abc import Iterator

from benchmarks import silence, workloads
from benchmarks.harness import Contender, Rig, Row, interleave
from psclient.core.cancellation import CancellationManager
from psclient.core.closure import Closure
from psclient.core.outcome import CallReport
from psclient.core.placement import Placement, ResourceAmounts
from psclient.core.queue import CoordinatedClosureQueue

_TRIALS = 40
_TURNS = 30_000
_CLOSURES = 20_000


def cancel_milliseconds(rig: Rig) -> float:
    """From `cancel` on an endless loop of ps writes, until `join` says that it has stopped."""
    value = silence.start_spinning(rig.coordinator)
    began = time.perf_counter()
    value.cancel()
    rig.coordinator.join()
    return 1000 * (time.perf_counter() - began)


def client_microseconds(rig: Rig) -> float:
    """The client's CPU for each of many scalar closures, from `schedule` to `fetch`."""
    began = time.process_time()
    workloads.rate(rig, "scalar", _CLOSURES)
    return 1e6 * (time.process_time() - began) / _CLOSURES


class Simulation:
    """A queue that stays at one length, as each closure that finishes is replaced.

    A quarter each are pinned, prefer a worker, need a GPU, and ask nothing. They have five
    priorities, and none is fused. One thread takes the workers' turns in rotation.
    """

    def __init__(self, workers: int, queued: int) -> None:
        self._queue = CoordinatedClosureQueue(CancellationManager(), max_queued=2 * queued)
        self._workers, self._count = workers, 0
        for worker in range(workers):
            self._queue.workers.declare(worker, ResourceAmounts.of({"gpu": worker % 2}))
            self._queue.dispatcher.attach(worker)
        self._gpu = Placement(needs=ResourceAmounts.of({"gpu": 1}))
        for _ in range(queued):
            self._put()

    def _put(self) -> None:
        number = self._count = self._count + 1
        worker = number // 4 % self._workers
        placement = Placement(worker), Placement(prefer=worker), self._gpu, Placement()
        self._queue.put(Closure(priority=number % 5, placement=placement[number % 4]))

    def microseconds(self) -> float:
        queue, before, began = self._queue, self._count, time.perf_counter()
        for turn in range(_TURNS):
            if call := queue.dispatcher.get_call(turn % self._workers, 0):
                queue.dispatcher.report(call, CallReport([None]))
                self._put()
        return 1e6 * (time.perf_counter() - began) / (self._count - before)


def waking_microseconds(workers: int) -> float:
    """With a sleeping thread for each worker: a pinned closure, from `put` to its result."""
    queue = CoordinatedClosureQueue(CancellationManager())

    def serve(worker: int) -> None:
        while call := queue.dispatcher.get_call(worker):
            queue.dispatcher.report(call, CallReport([None]))

    def visit(turns: int) -> float:
        began = time.perf_counter()
        for turn in range(turns):
            queue.put(closure := Closure(placement=Placement(turn % workers)))
            closure.wait()
        return 1e6 * (time.perf_counter() - began) / turns

    threads = [threading.Thread(target=serve, args=(worker,)) for worker in range(workers)]
    for worker, thread in enumerate(threads):
        queue.dispatcher.attach(worker)
        thread.start()
    visit(workers)
    cost = visit(3000)
    queue.close()
    for thread in threads:
        thread.join()
    return cost


def run(only: str) -> Iterator[Row]:
    if only in "cancel":
        with Contender("psclient") as ours:
            times = [ours(cancel_milliseconds) for _ in range(_TRIALS + 1)][1:]
        detail = f"worst of {_TRIALS}: {max(times):.0f} ms"
        yield Row("cancel a running closure", statistics.median(times), "ms", detail, at_most=50)
    if only in "workers":
        with Contender("psclient") as two, Contender("psclient", workers=16) as sixteen:
            few, many = interleave(
                lambda: two(client_microseconds), lambda: sixteen(client_microseconds)
            )
        detail = f"{many:.0f} against {few:.0f} µs a closure"
        yield Row("client CPU with 16 workers against 2", many / few, "×", detail, at_most=2)
    if only in "scale":
        small = interleave(Simulation(10, 10_000).microseconds)[0]  # with a small heap to collect
        large = interleave(Simulation(1000, 1_000_000).microseconds)[0]
        detail = f"{large:.0f} against {small:.0f} µs a closure"
        yield Row("1,000 and 1M against 10 and 10k", large / small, "×", detail, at_most=2)
        few, many = interleave(*(functools.partial(waking_microseconds, n) for n in (10, 1000)))
        detail = f"{many:.0f} against {few:.0f} µs a closure"
        yield Row("waking one of 1,000 against 10", many / few, "×", detail, at_most=2)
