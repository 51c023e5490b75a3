"""The queue as the design describes it: slow, plain, and sharing no logic with the real one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from psclient.core.fusion import CALL_BYTES, CALL_SECONDS


class Ending(NamedTuple):
    """How a closure ends.

    `detail` is the "result", the "error", or the cause of being "cancelled" or of a failed
    "input"; a "lost" closure has none. An error that the queue makes is given as its `Entry`.
    """

    kind: str
    detail: Any = None


@dataclass(eq=False, repr=False)
class Entry:
    closure: Any
    inputs: list
    kin: Any
    seconds: float | None
    size: int
    inflight: bool = False
    attempts: int = 0
    losses: int = 0
    worker: int | None = None
    doom: Ending | None = None
    ending: Ending | None = None
    settlings: int = 0  # how often the real closure has told its listener


class Model:
    def __init__(self, max_attempts):
        self.max_attempts = max_attempts
        self.entries = []
        self.limits = {}
        self.workers = set()
        self.woken = set()
        self.pending = None
        self.cancels = 0
        self.closed = False

    @property
    def unsettled(self):
        return [entry for entry in self.entries if not entry.ending]

    @property
    def inflight(self):
        return [entry for entry in self.entries if entry.inflight]

    @property
    def queued(self):
        return [entry for entry in self.unsettled if not entry.inflight]

    @property
    def finished(self):
        return sum(entry.ending.kind == "result" for entry in self.entries if entry.ending)

    def put(self, entry):
        self.entries.append(entry)
        failed = [each for each in entry.inputs if each.ending and each.ending.kind != "result"]
        real = [each for each in failed if each.ending.kind != "cancelled"]
        if self.pending:
            self._end(entry, Ending("cancelled", self.pending))
        elif failed:
            self._end(entry, _bequest((real or failed)[0]))
            if real:
                self.abort(entry)

    def take(self, worker):
        """The next call. A worker of `None` stands for `get`, which never fuses."""
        if worker is not None and (worker in self.woken or worker not in self.workers):
            self.woken.discard(worker)
            return []
        ready = [entry for entry in self.queued if all(each.ending for each in entry.inputs)]
        share = 1 if worker is None else len(ready) // len(self.workers)
        begun = self.finished + len(self.inflight)
        call = []
        for entry in ready:
            longer = [*call, entry]
            held = any(begun + len(longer) > limit for limit in self.limits.values())
            if held or (call and not _fuses(longer, share)):
                break
            call = longer
        for entry in call:
            entry.inflight, entry.worker = True, worker
            entry.attempts += 1
        return call

    def finish(self, entry, result):
        self._end(entry, Ending("result", result))

    def fail(self, entry, error):
        self._end(entry, Ending("error", error))
        if not entry.doom:
            self.abort(error)

    def requeue(self, entry):
        entry.inflight = False
        if entry.doom:
            self._end(entry, entry.doom)

    def refund(self, entry):
        entry.attempts -= 1
        entry.worker = None
        self.requeue(entry)

    def lose(self, entries):
        for entry in entries:
            entry.losses += 1
            if entries == [entry] and entry.losses >= self.max_attempts and not entry.doom:
                self._end(entry, Ending("lost"))
                self.abort(entry)
            else:
                self.requeue(entry)

    def abort(self, error):
        if not self.pending:
            self.pending = error
            self.cancel_all(error)

    def cancel_all(self, cause=None):
        self.cancels += 1
        for entry in self.queued:
            entry.ending = Ending("cancelled", cause)
        for entry in self.inflight:
            entry.doom = entry.doom or Ending("cancelled", cause)

    def close(self):
        self.closed = True
        self.cancel_all()
        for entry in self.inflight:
            self.requeue(entry)

    def _end(self, entry, ending):
        assert not entry.ending
        entry.inflight, entry.ending = False, ending
        if ending.kind != "result":
            for heir in self.entries:
                if not heir.ending and entry in heir.inputs:
                    self._end(heir, _bequest(entry))


def _bequest(entry):
    """How a closure ends that needed the result of `entry`, which has none."""
    kind, detail = entry.ending
    if kind in ("cancelled", "input"):
        return entry.ending
    return Ending("input", entry if kind == "lost" else detail)


def _fuses(call, share):
    first = call[0]
    return (
        first.kin is not None
        and first.seconds is not None
        and all(entry.kin == first.kin and not entry.attempts for entry in call)
        and len(call) <= share
        and len(call) * first.seconds <= CALL_SECONDS
        and sum(entry.size for entry in call) <= CALL_BYTES
    )
