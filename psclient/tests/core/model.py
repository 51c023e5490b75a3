"""The queue as the design describes it: slow, plain, and sharing no logic with the real one."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from psclient.core.scheduler.fusion import CALL_BYTES, CALL_SECONDS
from psclient.core.scheduler.ready_queues import OVERDUE_TICKS


class Ending(NamedTuple):
    """How a closure ends.

    `detail` is the "result", the "error", or the cause of being "cancelled" or of a failed
    "input"; one that is "lost", "late" or "unmatched" has none.
    An error that the queue makes is given as its `Entry`.
    """

    kind: str
    detail: Any = None


@dataclass(eq=False, repr=False)
class Entry:
    closure: Any
    inputs: list
    fusion_key: Any
    seconds: float | None
    size: int
    cached_values: list = field(default_factory=list)
    priority: int = 0
    pin: int | None = None
    prefer: int | None = None
    needs: dict = field(default_factory=dict)
    timeout: float | None = None
    inflight: bool = False
    attempts: int = 0
    workers_lost: int = 0
    worker: int | None = None
    pending_failure: Ending | None = None
    ending: Ending | None = None
    settlings: int = 0  # how often the real closure has told its listener

    @property
    def memory(self):
        return max(
            self.size + sum(cached.size for cached in self.cached_values),
            self.needs.get("memory", 0),
        )

    def fits(self, has):
        enough = all(has.get(name, 0) >= n for name, n in self.needs.items() if name != "memory")
        return enough and self.memory <= has.get("memory", math.inf)


class Model:
    """A closure's preferred worker depends on history, so it is read from the real queue."""

    def __init__(self, max_attempts, tolerant):
        self.tolerant = tolerant
        self.declared = {}
        self.held = {}  # by worker, the least recently used first
        self.reserved = {}
        self.ticks = 0
        self.max_attempts = max_attempts
        self.entries = []
        self.limits = {}
        self.workers = set()
        self.woken = set()
        self.pending = None
        self.cancels = 0
        self.finished = 0
        self.closed = False

    @property
    def unsettled(self):
        return [entry for entry in self.entries if not entry.ending or entry.inflight]

    @property
    def inflight(self):
        return [entry for entry in self.entries if entry.inflight]

    @property
    def queued(self):
        return [entry for entry in self.unsettled if not entry.inflight]

    @property
    def ready(self):
        ready = [entry for entry in self.queued if all(each.ending for each in entry.inputs)]
        return sorted(ready, key=lambda entry: -entry.priority)

    def has_no_worker(self, entry):
        able = [i for i, has in self.declared.items() if entry.pin in (None, i) and entry.fits(has)]
        return not able and bool(self.declared or entry.needs or entry.pin is not None)

    def best_workers_for(self, entry):
        """Those that are equally good."""
        able = [worker for worker in self.workers if entry.fits(self.declared[worker])]
        if entry.pin is not None or entry.prefer in able:
            return [None if entry.pin is not None else entry.prefer]
        rare = [b for b in entry.cached_values if any(b not in self.held[w] for w in self.workers)]
        held = {w: sum(cached.size for cached in rare if cached in self.held[w]) for w in able}
        return [w for w in able if held[w] == max(held.values()) > 0] or [None]

    def declare(self, worker, has):
        self.declared[worker] = has
        self.store([], worker)

    def attach(self, worker):
        if worker not in self.workers:
            self.workers.add(worker)
            self.held[worker], self.reserved[worker] = [], 0
        self.declared.setdefault(worker, {})

    def store(self, cached_values, worker):
        if worker in self.workers:
            others = [cached for cached in self.held[worker] if cached not in cached_values]
            room = self.declared[worker].get("memory", math.inf) - self.reserved[worker]
            while others and sum(cached.size for cached in others + cached_values) > room:
                del others[0]
            self.held[worker] = others + cached_values

    def check_matches(self):
        for entry in self.queued:
            if entry in self.ready and self.has_no_worker(entry):
                self._end(entry, Ending("unmatched"))
                self._report(entry)

    def cancel(self, entry):
        self.cancels += entry.inflight
        self._settle_early(entry, Ending("cancelled"))

    def expire(self, entry):
        self.cancels += 1
        self._settle_early(entry, Ending("late"))
        self._report(entry)

    def _settle_early(self, entry, ending):
        inflight, entry.pending_failure = entry.inflight, ending
        self._end(entry, ending)
        entry.inflight = inflight

    def _report(self, error):
        if not self.tolerant:
            self.abort(error)

    def put(self, entry):
        self.entries.append(entry)
        failed = [each for each in entry.inputs if each.ending and each.ending.kind != "result"]
        real = [each for each in failed if each.ending.kind != "cancelled"]
        if self.pending:
            self._end(entry, Ending("cancelled", self.pending))
        elif failed:
            self._end(entry, _inherited((real or failed)[0]))
            if real:
                self._report(entry)

    def take(self, worker, taken_from=None):
        """The next call.

        Args:
            taken_from: The preferred worker of the call that the real queue has given it.
        """
        if worker in self.woken or worker not in self.workers:
            self.woken.discard(worker)
            return []
        has = self.declared.get(worker, {})
        share = len(self.ready) // len(self.workers)
        ready = self.open_to(worker, preferring=(None, worker))
        if taken_from not in (None, worker):
            overdue = [
                entry for entry in self.ready if entry.closure.preferred_worker == taken_from
            ]
            assert self.ticks >= OVERDUE_TICKS
            assert all(overdue[0].priority > entry.priority for entry in ready)
            ready = overdue
            assert ready[0].fits(has)
        begun = self.finished + len(self.inflight)
        call = []
        for entry in ready:
            longer = [*call, entry]
            held = any(begun + len(longer) > limit for limit in self.limits.values())
            if held or (call and not _fuses(longer, share, has)):
                break
            call = longer
        for entry in call:
            entry.inflight, entry.worker = True, worker
            entry.attempts += 1
        if call:
            shared = sum(cached.size for cached in call[0].cached_values)
            self.reserved[worker] = max(call[0].memory - shared, sum(entry.size for entry in call))
            self.store(call[0].cached_values, worker)
        return call

    def open_to(self, worker, preferring):
        has = self.declared.get(worker, {})
        able = [entry for entry in self.ready if entry.pin in (None, worker) and entry.fits(has)]
        return [entry for entry in able if entry.closure.preferred_worker in preferring]

    def finish(self, entry, result):
        self.finished += 1
        self._end(entry, Ending("result", result))
        self.check_matches()

    def fail(self, entry, error):
        self._end(entry, Ending("error", error))
        if not entry.pending_failure:
            self._report(error)

    def requeue(self, entry):
        if entry.pending_failure:
            self._end(entry, entry.pending_failure)
        entry.inflight = False
        self.check_matches()

    def refund(self, entry):
        entry.attempts -= 1
        entry.worker = None
        self.requeue(entry)

    def lose(self, entries):
        for entry in entries:
            entry.workers_lost += 1
            if (
                entries == [entry]
                and entry.workers_lost >= self.max_attempts
                and not entry.pending_failure
            ):
                self._end(entry, Ending("lost"))
                self._report(entry)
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
            entry.pending_failure = entry.pending_failure or Ending("cancelled", cause)

    def close(self):
        self.closed = True
        self.cancel_all()
        for entry in self.inflight:
            self.requeue(entry)

    def _end(self, entry, ending):
        assert not entry.ending or entry.inflight
        ending = entry.ending or ending
        entry.inflight, entry.ending = False, ending
        if ending.kind != "result":
            for dependant in self.entries:
                if not dependant.ending and entry in dependant.inputs:
                    self._end(dependant, _inherited(entry))


def _inherited(entry):
    """How a closure ends that needed the result of `entry`, which has none."""
    kind, detail = entry.ending
    if kind in ("cancelled", "input"):
        return entry.ending
    return Ending("input", detail if kind == "error" else entry)


def _fuses(call, share, has):
    first = call[0]
    return (
        first.fusion_key is not None
        and first.seconds is not None
        and all(entry.fusion_key == first.fusion_key and not entry.attempts for entry in call)
        and len({(e.priority, e.pin, e.prefer, str(e.needs)) for e in call}) == 1
        and not any(entry.timeout for entry in call)
        and sum(e.size for e in call + first.cached_values) <= has.get("memory", math.inf)
        and len(call) <= share
        and len(call) * first.seconds <= CALL_SECONDS
        and sum(entry.size for entry in call) <= CALL_BYTES
    )
