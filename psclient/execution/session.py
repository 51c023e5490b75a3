"""One worker's stay in the cluster, from its admission until it leaves or is lost."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.core.call_report import Report
from psclient.core.cancellation import CancellationManager, CancelScope
from psclient.core.closure import Closure
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.worker import Worker
from psclient.execution.runner import RemoteRunner
from psclient.rpc import health
from psclient.rpc.channel import Link, LinkError
from psclient.rpc.health import WatchedLink
from psclient.rpc.operands import Operands
from psclient.submit.cached_tensors import Shelf
from psclient.tfcompat import _private
from psclient.values.per_worker import Resources, Store

# After a ps has restarted, a worker's connection to it stays in backoff for a second or two.
_GREETING_SECONDS = 5.0
_GREETING_TIMEOUT = 30.0


class Workplace(NamedTuple):
    """What all shifts share.

    Attributes:
        links: To each task that is in good standing.
        greeting: A function that succeeds on a worker which can reach every ps.
        check_ps: Looks at each ps, and returns the failure to report if one has failed.
        evict: Gives up on the task at the far end of a link, for a reason.
        kill_timeout: Seconds that an aborted call gets to end.
        restart: Replaces a task's process, if psclient started it.
    """

    queue: CoordinatedClosureQueue
    cancellation_manager: CancellationManager
    resources: Resources
    links: Mapping[Task, Link]
    operands: Operands
    greeting: Any
    check_ps: Callable[[], BaseException | None]
    evict: Callable[[WatchedLink, str], None]
    kill_timeout: float
    restart: Callable[[Task], None]


class Shift:
    """The `Runner` of one worker. It decides whether a failure is the closure's or a machine's."""

    def __init__(self, link: WatchedLink, workplace: Workplace) -> None:
        self.link = link
        self.lost: str | None = None
        self._workplace = workplace
        self._runner: RemoteRunner | None = None
        index = link.task.index
        wake = functools.partial(workplace.queue.wake, index)
        self.store = Store(workplace.resources, link.task, wake, self._blame)
        self.worker = Worker(index, self, workplace.queue, workplace.cancellation_manager)

    @property
    def ready(self) -> bool:
        return self._runner is not None

    def prepare(self) -> None:
        place = self._workplace
        try:
            if not self._runner:
                self._greet()
                self._runner = RemoteRunner(
                    self.link, place.links, place.operands, self.store, self._escalate
                )
            wanted = place.queue.held_by(self.link.task.index)
            self._runner.shelf.keep_only(wanted)
            self._runner.shelf.stock(wanted)
        except tf.errors.OpError as error:
            self._blame(error)
            return place.evict(self.link, f"could not be set up: {error.message}")
        with _private.dispatching_to(self.store):
            self.store.build_missing()
        place.operands.release_unwanted()

    def run(self, call: Sequence[Closure], scope: CancelScope) -> Report:
        assert self._runner
        # Machines often go together. A retry must not be charged for each that has already gone.
        if call[0].losses and (problem := self.link.problem()):
            self._workplace.evict(self.link, problem)
        if self.lost:
            return Report()
        try:
            self._runner.finished = []
            self._make_room(self._runner.shelf, call[0])
            report = self._runner.run(call, scope)
        except Exception as error:
            report = Report(error=error)
        verdict = self._blame(report.error) if report.error else None
        if verdict and verdict.lost:
            verdict = verdict._replace(results=self._runner.finished)
        return verdict._replace(steps=report.steps) if verdict else report

    def free(self, links: Mapping[Task, Link]) -> None:
        """Frees what this shift has left on the servers, as far as `links` reach them."""
        self.store.clear()
        if self._runner:
            self._runner.lane.close({**self._workplace.links, **links})

    def _make_room(self, shelf: Shelf, closure: Closure) -> None:
        """Frees the copies that the call's dispatch has evicted, and sends those that it needs."""
        if shelf.handles:
            shelf.keep_only(self._workplace.queue.held_by(self.link.task.index) | {*closure.blobs})
        shelf.stock(closure.blobs)

    def _escalate(self, ended: threading.Event) -> None:
        place = self._workplace
        if not ended.wait(Deadline(place.kill_timeout).remaining()) and not self.lost:
            late = f"has not stopped a cancelled call within kill_timeout={place.kill_timeout} s"
            place.evict(self.link, late)
            place.restart(self.link.task)

    def _greet(self) -> None:
        deadline = Deadline(_GREETING_SECONDS)
        while True:
            try:
                self.link.call(self._workplace.greeting, [], _GREETING_TIMEOUT)
                return
            except tf.errors.OpError as error:
                if isinstance(error, LinkError) or deadline.passed():
                    raise
            time.sleep(0.1)

    def _blame(self, error: BaseException) -> Report | None:
        """What to report if a machine caused `error`. The machines are asked, not the message."""
        problem = None if self.lost else self.link.problem()
        if not problem and (ps_failure := self._workplace.check_ps()):
            if self._runner:
                self._runner.lane.fence_survivors(self._workplace.links)
            return Report(error=ps_failure)
        if not problem and health.is_transport_error(error):
            problem = f"lost touch with the cluster ({' '.join(str(error).split())})"
        if problem:
            self._workplace.evict(self.link, problem)
        if not self.lost:
            return None
        if isinstance(error, LinkError) and not error.delivered:
            return Report()
        return Report(lost=self.lost)
