"""The client's side of learning each ps's real memory, CPU and traffic."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from typing import NamedTuple

import tensorflow as tf

from psclient import background
from psclient.cluster import usage_file
from psclient.cluster.usage_file import UsageTotals
from psclient.membership.membership import Membership
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel
from psclient.rpc.health import PROBE_SECONDS

_READ_SECONDS = 1.0
_SECONDS_FOR_EACH_PS = 0.05  # with very many ps tasks, each is read less often
_READINGS_KEPT = 300
_PATH = tensors.encode_strings([usage_file.PATH.encode()], ())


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


class _Readings:
    """What has been read from one ps through one channel. A ps that restarts gets a new one.

    Attributes:
        has_file: Whether the server reports its usage, or `None` until it has answered.
        totals: The readings, each with the `time.perf_counter` at which it arrived.
    """

    def __init__(self, channel: EagerChannel) -> None:
        self.channel = channel
        self.has_file: bool | None = None
        self.totals = collections.deque[tuple[float, UsageTotals]](maxlen=_READINGS_KEPT)

    def read(self) -> None:
        if self.has_file is None:  # reading a missing file would put a warning in the server's log
            (found,) = self.channel.run("MatchingFiles", [_PATH], PROBE_SECONDS)
            self.has_file = bool(tensors.decode_strings(found))
        if self.has_file:
            (content,) = self.channel.run("ReadFile", [_PATH], PROBE_SECONDS)
            totals = usage_file.decode(tensors.decode_strings(content)[0])
            if not self.totals or totals.clock > self.totals[-1][1].clock:
                self.totals.append((time.perf_counter(), totals))


class PsUsageReader:
    """Reads every ps's usage on a thread of its own, so that nobody who asks for it has to wait."""

    def __init__(self, membership: Membership, stopped: threading.Event) -> None:
        self._membership = membership
        self._readings: dict[int, _Readings] = {}
        background.thread("ps-usage", self._loop, stopped).start()

    def is_plain(self, index: int) -> bool:
        """Returns whether a ps is known to be a server that psclient did not start."""
        return index in self._readings and self._readings[index].has_file is False

    def between(self, start: float, end: float = math.inf) -> dict[int, PsUsage]:
        """Returns the usage, by index, of each ps that has been read twice within that time."""
        found = {}
        for index, readings in self._readings.copy().items():
            within = [totals for at, totals in readings.totals.copy() if start <= at <= end]
            if len(within) > 1:
                found[index] = _usage(within[0], within[-1])
        return found

    def _loop(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            members = self._membership.of_job("ps")
            for member in members:
                index, channel = member.task.index, member.channel
                if not channel or stopped.is_set():
                    continue
                if index not in self._readings or self._readings[index].channel is not channel:
                    self._readings[index] = _Readings(channel)
                with contextlib.suppress(tf.errors.OpError):  # its watcher reports a failed ps
                    self._readings[index].read()
            stopped.wait(max(_READ_SECONDS, _SECONDS_FOR_EACH_PS * len(members)))


def _usage(first: UsageTotals, last: UsageTotals) -> PsUsage:
    rate = UsageTotals(
        *((b - a) / (last.clock - first.clock) for a, b in zip(first, last, strict=True))
    )
    idle_share = rate.machine_idle_seconds / rate.machine_seconds if rate.machine_seconds else 1
    return PsUsage(last, rate.cpu_seconds, 1 - idle_share, rate.received, rate.sent)
