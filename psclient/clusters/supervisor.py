"""Keeping a set of tasks running on an engine."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from absl import logging

from psclient import units
from psclient.clusters.engines.base import Setup, make_engine
from psclient.clusters.process.messages import Order, Report
from psclient.clusters.spec import Spec, Task

Observer = Callable[[Task, str, Any], None]

_TAIL_LINES = 30
_LONGEST_BACKOFF = 30.0
_MOST_EXPLAINED = 3  # tasks in one reminder; the others are only named


@dataclass(eq=False)
class Berth:
    """One task, through all the processes that are it in turn.

    Attributes:
        order: Makes the order for its next process.
        replaced: Whether a process that ends is followed by another.
        address: That of its latest process to have arrived.
        pid: Set while a process is up.
        ending: How its latest process ended, in words that follow its name.
        stillborn: How many processes in a row have ended without arriving.
        waiting_since: When it was first launched, or launched again. Set until it has arrived.
    """

    task: Task
    order: Callable[[Berth], Order]
    replaced: bool
    ticket: int | None = None
    address: str | None = None
    pid: int | None = None
    ending: str | None = None
    stillborn: int = 0
    relaunch_at: float | None = None
    waiting_since: float | None = None
    tail: collections.deque[str] = field(default_factory=lambda: collections.deque((), _TAIL_LINES))


class Fleet:
    """Launches tasks, collects their addresses, prints their logs, and replaces those that die.

    Args:
        observe: Is told each task's news, on the fleet's thread: "requested", "arrived", "lost"
            (it will be replaced), "exit" (it will not), and the task's own messages.
    """

    def __init__(
        self,
        engine: str,
        setup: Setup,
        options: Mapping[str, Any],
        observe: Observer = lambda task, kind, detail: None,
    ) -> None:
        self.start_timeout = units.check_seconds("start_timeout", setup.start_timeout)
        self.berths: dict[Task, Berth] = {}
        self._observe = observe
        self._reports: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self._engine = make_engine(engine, setup, self._reports.put, options)
        self._tickets = itertools.count()
        self._holders: dict[int, Berth] = {}
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._down: str | None = None  # why nothing more can be launched
        self._thread = threading.Thread(target=self._run, name="psclient-fleet", daemon=True)
        self._closing = threading.Event()
        self._reminder = threading.Thread(target=self._remind, name="psclient-waits", daemon=True)

    def open(self) -> None:
        self._engine.open()
        self._thread.start()
        self._reminder.start()

    def spec(self, jobs: Collection[str] = ("worker", "ps")) -> Spec:
        """By index, whatever the order of arrival."""
        berths = sorted(self.berths.copy().items())
        return {
            job: {task.index: b.address for task, b in berths if task.job == job and b.address}
            for job in jobs
        }

    def start(self, task: Task, order: Callable[[Berth], Order], *, replaced: bool) -> None:
        """Does nothing to a task that is running or on its way. It does not wait."""
        with self._lock:
            berth = self.berths.setdefault(task, Berth(task, order, replaced))
            if berth.ticket is None:
                berth.stillborn = 0
                self._launch(berth)

    def await_arrival(
        self, tasks: Collection[Task], meanwhile: Callable[[], object] = bool
    ) -> None:
        """Raises as soon as one has died on the way, or when `start_timeout` has passed."""
        deadline = time.monotonic() + self.start_timeout
        berths = [self.berths[task] for task in tasks]
        while True:
            meanwhile()
            with self._lock:
                missing = [berth for berth in berths if not berth.pid]
                failed = [b for b in missing if b.stillborn or (b.ending and not b.relaunch_at)]
                if not missing:
                    return
                if not failed and time.monotonic() < deadline:
                    self._changed.wait(0.1)
                    continue
            if failed:
                raise RuntimeError(
                    self.describe(failed[0].task, f"{failed[0].ending} at its start")
                )
            raise self.overdue([berth.task for berth in missing])

    def overdue(self, tasks: list[Task]) -> TimeoutError:
        late = f"did not start within start_timeout={self.start_timeout} s"
        others = f", and nor did {', '.join(map(str, tasks[1:]))}" if tasks[1:] else ""
        return TimeoutError(self.describe(tasks[0], late + others))

    def describe(self, task: Task, what: str) -> str:
        berth = self.berths[task]
        notes = "" if berth.ticket is None else self._engine.explain(berth.ticket)
        log = "\n".join(berth.tail.copy())
        log = f"The end of its log:\n{log}" if log else "" if notes else "Its log is empty."
        return "\n".join(filter(None, [f"{task} {what}.", notes, log]))

    def tell(self, task: Task, message: Any) -> None:
        if (ticket := self.berths[task].ticket) is not None:
            self._engine.tell(ticket, message)

    def replace(self, task: Task) -> None:
        with self._lock:
            if berth := self.berths.get(task):
                self._release(berth)
                self._launch(berth)

    def stop(self, task: Task) -> None:
        with self._lock:
            self._release(self.berths.pop(task))

    def close(self, error: BaseException | None = None) -> None:
        """Returns when every task is gone, and all that they printed has been passed on."""
        with self._lock:
            self._down = self._down or "has been shut down"
        self._closing.set()
        try:
            if self._reminder.is_alive():
                self._reminder.join(10)  # it may be asking the engine, which is about to close
            self._engine.close(error)
        finally:
            self._reports.put(None)
            if self._thread.is_alive():
                self._thread.join()

    def _run(self) -> None:
        while True:
            due = [berth for berth in self.berths.copy().values() if berth.relaunch_at]
            with contextlib.suppress(queue.Empty):
                if not (report := self._reports.get(timeout=0.1 if due else None)):
                    return
                self._take(report)
            with self._lock:
                for berth in self.berths.values():
                    if berth.relaunch_at and berth.relaunch_at <= time.monotonic():
                        self._launch(berth)

    def _remind(self) -> None:
        """Logs which tasks have not started, and why, for as long as there are any."""
        interval, logged_at = self._engine.reminder_seconds, -math.inf
        while not self._closing.wait(interval / 30):
            with self._lock:
                waiting = [berth for berth in self.berths.values() if berth.waiting_since]
                now = time.monotonic()
                since = min((berth.waiting_since or now for berth in waiting), default=now)
            if now >= max(since, logged_at) + interval:
                logged_at = now
                names = ", ".join(str(berth.task) for berth in waiting)
                reasons = "\n".join(map(self._why_waiting, waiting[:_MOST_EXPLAINED]))
                logging.warning("Still waiting for %s after %d s.\n%s", names, now - since, reasons)

    def _why_waiting(self, berth: Berth) -> str:
        ticket, log = berth.ticket, berth.tail.copy()
        if ticket is None:
            reason = f"Its last process {berth.ending}, and another will be launched."
        else:
            try:
                reason = self._engine.explain(ticket) or "Its process is still starting up."
            except Exception as error:
                reason = f"The engine cannot say why ({error})."
        return f"{berth.task}: {reason}" + (f" It last printed: {log[-1]}" if log else "")

    def _take(self, report: Report) -> None:
        ticket, kind, detail = report
        with self._lock:
            holders = self._holders.values() if ticket is None else [self._holders.get(ticket)]
            berths = [*filter(None, holders)]
            if ticket is None and kind == "exit":
                self._down = self._down or detail
            for berth in berths:
                self._hear(berth, kind, detail)
            self._changed.notify_all()
        if kind in ("stdout", "stderr") and berths:
            name = "{}:{}".format(*berths[0].task)
            with contextlib.suppress(OSError, ValueError):  # nobody is reading any more
                print(f"[{name}] {detail}", file=getattr(sys, kind), flush=True)

    # The lock is held in all that follows.

    def _hear(self, berth: Berth, kind: str, detail: Any) -> None:
        if kind in ("stdout", "stderr", "boot"):
            return berth.tail.append(detail)
        if kind == "arrived":
            (berth.address, berth.pid), berth.stillborn = detail, 0
            berth.waiting_since = None
        elif kind == "exit":
            berth.stillborn += not berth.pid
            berth.ending = detail or "exited"
            self._release(berth)
            if berth.replaced and detail and not self._down:
                backoff = min(0.1 * (2 ** min(berth.stillborn, 10) - 1), _LONGEST_BACKOFF)
                berth.relaunch_at, kind = time.monotonic() + backoff, "lost"
            else:
                berth.waiting_since = None
        self._observe(berth.task, kind, detail)

    def _launch(self, berth: Berth) -> None:
        berth.relaunch_at, berth.ending = None, self._down
        if self._down:
            berth.waiting_since = None
            return self._observe(berth.task, "exit", self._down)
        berth.waiting_since = berth.waiting_since or time.monotonic()
        ticket = berth.ticket = next(self._tickets)
        self._holders[ticket] = berth
        self._observe(berth.task, "requested", None)
        try:
            self._engine.launch(ticket, berth.order(berth))
        except Exception as error:
            self._reports.put(Report(ticket, "exit", f"could not be launched ({error})"))

    def _release(self, berth: Berth) -> None:
        ticket, berth.ticket, berth.pid, berth.relaunch_at = berth.ticket, None, None, None
        if ticket is not None:
            del self._holders[ticket]
            if not self._down:
                self._engine.release(ticket)


def server_order(berth: Berth) -> Order:
    return Order(berth.task, "psclient.clusters.server:be_server", (berth.address,))
