"""Each ps's real memory, CPU and traffic over some time, from the statuses that it has given."""

from __future__ import annotations

from typing import NamedTuple

from psclient.cluster.spec import Task
from psclient.cluster.usage import UsageTotals
from psclient.membership.membership import Membership


class PsUsage(NamedTuple):
    """What one ps used over some seconds.

    Attributes:
        totals: Its totals at the end of that time.
        cpu: How many cores it kept busy.
        machine_share: How busy its machine was, with all processes, from 0 to 1.
        received: Bytes a second.
        sent: Bytes a second.
    """

    totals: UsageTotals
    cpu: float
    machine_share: float
    received: float
    sent: float

    @property
    def cpu_share(self) -> float:
        """The share of its cores that it kept busy."""
        return self.cpu / self.totals.cores


def is_plain(membership: Membership, index: int) -> bool:
    """Returns whether a ps is known to be a server that psclient did not start."""
    channel = membership.members[Task("ps", index)].last_channel
    return bool(channel and channel.exchange.is_plain)


def usage_between(membership: Membership, start: float, end: float) -> dict[int, PsUsage]:
    """Returns the usage, by index, of each ps that has been read twice within that time.

    It reads what the watchers have learnt, and so never waits for a server.
    """
    found = {}
    for member in membership.of_job("ps"):
        readings = member.last_channel.exchange.usage.copy() if member.last_channel else ()
        if len(within := [totals for at, totals in readings if start <= at <= end]) > 1:
            found[member.task.index] = _usage(within[0], within[-1])
    return found


def _usage(first: UsageTotals, last: UsageTotals) -> PsUsage:
    rate = UsageTotals(
        *((b - a) / (last.clock - first.clock) for a, b in zip(first, last, strict=True))
    )
    idle_share = rate.machine_idle_seconds / rate.machine_seconds if rate.machine_seconds else 1
    return PsUsage(last, rate.cpu_seconds, 1 - idle_share, rate.received, rate.sent)
