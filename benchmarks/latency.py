"""What each millisecond of round trip adds to a step of the narrow click model, on one worker.

A relay in this process holds back all that goes to and from each task. With more workers, the
waiting of one would hide behind the computing of another.
"""

from __future__ import annotations

import contextlib
import queue
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import click_jobs
from benchmarks.click_data import Workload
from benchmarks.harness import Row
from benchmarks.turns import Contestant

ROUND_TRIP_SECONDS = 0.010
RUNS, _STEPS = 3, 500  # an epoch has about ten round trips of its own


class Relay:
    """Ports on loopback that pass each connection on, after the delay of its job."""

    def __init__(self) -> None:
        self.round_trips = {"ps": 0.0, "worker": 0.0}
        self._listeners: list[socket.socket] = []

    def in_front_of(self, spec: dict[str, list[str]]) -> dict[str, list[str]]:
        """Returns a cluster of its own ports, for the ps tasks and the first worker."""
        tasks = {"ps": spec["ps"], "worker": spec["worker"][:1]}
        return {job: [self._listen(job, each) for each in found] for job, found in tasks.items()}

    def close(self) -> None:
        for listener in self._listeners:
            with listener:
                listener.shutdown(socket.SHUT_RDWR)

    def _listen(self, job: str, address: str) -> str:
        host, port = address.split(":")
        self._listeners.append(listener := socket.create_server((host, 0)))

        def accept() -> None:
            while caller := listener.accept()[0]:
                _start(self._join, job, caller, (host, int(port)))

        _start(accept)
        return f"{host}:{listener.getsockname()[1]}"

    def _join(self, job: str, caller: socket.socket, address: tuple[str, int]) -> None:
        with caller, socket.create_connection(address) as task:
            other_way = _start(self._pass_on, job, task, caller)
            self._pass_on(job, caller, task)
            other_way.join()

    def _pass_on(self, job: str, source: socket.socket, target: socket.socket) -> None:
        held: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def take() -> None:
            try:
                while data := source.recv(1 << 20):
                    held.put((time.monotonic() + self.round_trips[job] / 2, data))
            finally:
                held.put((0, b""))

        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _start(take)
        for due, data in iter(held.get, (0, b"")):
            time.sleep(max(0, due - time.monotonic()))
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _start(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    def until_closed() -> None:
        with contextlib.suppress(OSError):
            function(*arguments)

    (thread := threading.Thread(target=until_closed, daemon=True)).start()
    return thread


def run(only: str) -> Iterator[Row]:
    delayed: list[list[str]] = [[], ["ps"], ["ps", "worker"]]
    with (
        contextlib.closing(Relay()) as relay,
        contextlib.closing(Contestant("psclient", "gated", reach=relay.in_front_of)) as contestant,
    ):

        def step_seconds(jobs: list[str]) -> float:
            relay.round_trips = {job: ROUND_TRIP_SECONDS * (job in jobs) for job in delayed[-1]}
            return contestant.turn().seconds / _STEPS

        for kind, raw_ids in ("fixed", None), ("dynamic", "int64"):
            work = Workload("narrow", _STEPS, raw_ids=raw_ids)
            contestant.start(click_jobs.epochs, work, 1 + RUNS * len(delayed))
            contestant.wait()
            runs = [[*map(step_seconds, delayed)] for _ in range(RUNS)]
            contestant.resume()
            near, *far = map(statistics.median, zip(*runs, strict=True))
            for links, seconds in zip(("to the ps", "on every link"), far, strict=True):
                added = (seconds - near) / ROUND_TRIP_SECONDS
                detail = f"{seconds * 1e3:.1f} against {near * 1e3:.1f} ms a step"
                yield Row(f"{kind}: for each ms {links}", added, "ms", detail, at_most=1.1)
