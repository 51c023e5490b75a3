"""The thread that checks whether one task is healthy, or has come back."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from psclient import background
from psclient.cluster import network
from psclient.cluster.exchange import Need
from psclient.cluster.spec import Task
from psclient.core.deadline import Deadline
from psclient.membership.member import Member
from psclient.rpc import health
from psclient.rpc.channel import Channel, token_problem
from psclient.rpc.health import STOPPED, ProbedChannel
from psclient.tfcompat import patches
from psclient.timings import TIMINGS
from psclient.variables.stored.stores import cluster_stores

_BACKOFF_SHARE = 0.1  # of the time for which a task has been lost
_CHECKS_PER_PING_RESET = 15


@dataclass(eq=False)
class TaskWatcher:
    """Probes one member for as long as it is a member, and reports what it finds.

    The longer a task has been lost, the less often it is probed.

    Attributes:
        evict: Called with the member's channel and what is wrong, when the task has failed.
        report_probe: Called after each probe of a member that has no channel, with the address
            that was probed and the task that answered there, if any did.
        report_refusal: Called instead, with the address and the problem, if the server there has
            another token.
        report_notice: Called once with the member's channel, when the task has got SIGTERM.
        token: The task's token, if that is known. A stranger may take a lost task's port, and is
            then shown no other.
    """

    member: Member
    evict: Callable[[ProbedChannel, str], None]
    report_probe: Callable[[Member, str, Task | None], None]
    report_refusal: Callable[[Member, str, str], None]
    report_notice: Callable[[ProbedChannel], None]
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._lost_at: float | None = None
        self._next_probe = Deadline(0)

    def start(self) -> None:
        task = self.member.task
        background.thread(f"watch-{task.job}-{task.index}", self._loop).start()

    def _loop(self) -> None:
        member = self.member
        for count in itertools.count(1):
            steady = (channel := member.channel) and not channel.exchange.notice_seen
            if member.gone.wait(TIMINGS.check if steady else TIMINGS.lost_check):
                return
            with background.reporting_errors():
                if channel := member.channel:
                    self._check(channel, count)
                elif self._probe_is_due():
                    self._probe_lost_task()

    def _check(self, channel: ProbedChannel, count: int) -> None:
        self._lost_at = None
        if problem := channel.problem():
            if not self.member.gone.is_set():  # otherwise the client has closed the channel
                self.evict(channel, problem)
        elif channel.exchange.notice_seen:
            self._let_worker_go(channel)
        else:
            self._follow_status(channel, count)

    def _follow_status(self, channel: ProbedChannel, count: int) -> None:
        channel.exchange.read_status()
        if channel.task.job == "ps":
            cluster_stores().keep_up(channel.task.index)
        if channel.exchange.notice_seen:
            channel.exchange.tell(Need.FINISHING)
            self.report_notice(channel)
        elif count % _CHECKS_PER_PING_RESET == 0 and patches.has_keepalive():
            # A server hangs up on a connection that carries only keepalive pings, so use
            # TensorFlow's now and then. That has no time limit, so it gets its own thread.
            background.thread("ping", health.tensorflow_reaches, channel.task).start()

    def _let_worker_go(self, channel: ProbedChannel) -> None:
        """Lets a worker that has got SIGTERM exit, if its last call has ended."""
        if (session := self.member.session) and session.worker.join(0):
            self.evict(channel, STOPPED)

    def _probe_is_due(self) -> bool:
        """Returns whether to probe the lost task now. If so, it sets the time of the next probe."""
        now = time.monotonic()
        if self._lost_at is None or self.member.expected.is_set():
            self.member.expected.clear()
            self._lost_at = now
        elif not self._next_probe.passed():
            return False
        pause = _BACKOFF_SHARE * (now - self._lost_at)
        self._next_probe = Deadline(min(pause, TIMINGS.longest_lost_check))
        return True

    def _probe_lost_task(self) -> None:
        member = self.member
        address, deadline = member.address, Deadline(TIMINGS.probe)
        try:
            with Channel(member.task, address, token=self.token) as channel:
                identity = channel.identity(TIMINGS.probe)
        except PermissionError:
            return self.report_refusal(member, address, token_problem())
        if channel.incarnation != member.turned_away:
            self.report_probe(member, address, identity)
        if identity and member.task.job == "ps":  # its eviction has ended the lease too
            cluster_stores().keep_up(member.task.index)
        if not identity and deadline.passed() and not member.channel:
            # The task is frozen. TensorFlow may have connected to it again, and would wait with no
            # limit. See test_a_strategy_connected_without_keepalive_warns_and_survives_a_freeze.
            network.shut_connections_to(address)
