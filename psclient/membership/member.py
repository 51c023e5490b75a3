"""One task of the cluster, and the thread that watches it."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable

from psclient.clusters import network
from psclient.clusters.spec import Task
from psclient.core.deadline import Deadline
from psclient.execution.session import WorkerSession
from psclient.rpc import transport
from psclient.rpc.channel import Channel
from psclient.rpc.health import PROBE_SECONDS, ProbedChannel

CHECK_SECONDS = 1.0
_RETURN_CHECK_SECONDS = 0.1
_CHECKS_PER_TOUCH = 15
_LONGEST_BACKOFF = 5.0


class Member:
    """A worker or a ps, whether or not it is there.

    Attributes:
        channel: Set while it is in good standing.
        last_channel: A ps's latest link, which knows what it should be holding.
        session: A worker's latest stay.
        problem: Why it has no link, in words that follow its name.
        answering: It has no link, but the right server is at its address.
        leaving: It has been asked to finish its call and go.
        gone: Set when it is no longer a member.
        gpus: How many it had when it was last admitted.
        declared: The resources that the user or the cluster has given it.
        lost_at: When it was last without a link, unless closures have stopped waiting for it.
    """

    def __init__(self, task: Task, address: str) -> None:
        self.task = task
        self.address = address
        self.channel: ProbedChannel | None = None
        self.last_channel: ProbedChannel | None = None
        self.session: WorkerSession | None = None
        self.problem = "has not answered yet"
        self.answering = False
        self.leaving = False
        self.gone = threading.Event()
        self.refusals = 0
        self.gpus = 0
        self.declared: dict[str, float] = {}
        self.lost_at: float | None = time.monotonic()
        self._not_before = 0.0

    def __str__(self) -> str:
        return f"{self.task} at {self.address}"

    @property
    def resources(self) -> dict[str, float]:
        return {**({"gpu": self.gpus} if self.gpus else {}), **self.declared}

    @property
    def state(self) -> str:
        return "lost" if not self.channel else "draining" if self.leaving else "live"

    @property
    def working(self) -> bool:
        """Whether it is live. One that has failed its set-up must first pass it, to count."""
        proven = not self.refusals or (self.session is not None and self.session.ready)
        return self.state == "live" and proven

    @property
    def admissible(self) -> bool:
        waiting = self.answering and not self.channel and not self.leaving
        return waiting and time.monotonic() >= self._not_before

    def refuse(self, problem: str) -> None:
        """Notes that it could not be admitted, and puts off the next try."""
        self.problem, self.answering = problem, False
        self._not_before = time.monotonic() + min(0.1 * 2**self.refusals, _LONGEST_BACKOFF)
        self.refusals = min(self.refusals + 1, 10)

    def watch(self, evict: Callable[[ProbedChannel, str], None], back: Callable[[], None]) -> None:
        """Starts the thread that calls `evict` when the task fails, and `back` when it answers."""
        name = f"psclient-watch-{self.task.job}-{self.task.index}"
        threading.Thread(target=self._watch, args=(evict, back), name=name, daemon=True).start()

    def _watch(self, evict: Callable[[ProbedChannel, str], None], back: Callable[[], None]) -> None:
        for count in itertools.count(1):
            if self.gone.wait(CHECK_SECONDS if self.channel else _RETURN_CHECK_SECONDS):
                return
            if not (channel := self.channel):
                self._look_for_return(back)
            elif problem := channel.problem():
                evict(channel, problem)
            elif count % _CHECKS_PER_TOUCH == 0 and transport.has_keepalive():
                # In a thread of its own, since nothing limits how long it takes.
                threading.Thread(target=transport.touch, args=(self.task,), daemon=True).start()

    def _look_for_return(self, back: Callable[[], None]) -> None:
        address, silence = self.address, Deadline(PROBE_SECONDS)
        with Channel(self.task, address) as channel:
            identity = channel.identity(PROBE_SECONDS)
        self.answering = identity == self.task and address == self.address
        if self.answering:
            back()
        elif identity:
            self.problem = f"is a server that was started as {identity}"
        elif silence.passed() and not self.channel:
            network.sever(address)  # TensorFlow may have dialled it again, and be waiting
