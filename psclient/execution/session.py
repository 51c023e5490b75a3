"""One worker's stay in the cluster, from its admission until it leaves or is lost."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.core.call_report import CallReport
from psclient.core.cancellation import CancellationManager, CancelScope
from psclient.core.closure import Closure
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.worker import Worker
from psclient.execution.runner import RemoteRunner
from psclient.execution.worker_cache import WorkerCache
from psclient.rpc import health
from psclient.rpc.channel import ChannelError, EagerChannel
from psclient.rpc.health import ProbedChannel
from psclient.rpc.operands import OperandCache
from psclient.tfcompat.coordinator import dispatching_to
from psclient.values.per_worker import PerWorkerRegistry, ReplicaStore

# After a ps has restarted, a worker's connection to it stays in backoff for a second or two.
_GREETING_SECONDS = 5.0
_GREETING_TIMEOUT = 30.0


class SessionContext(NamedTuple):
    """What all shifts share.

    Attributes:
        channels: To each task that is in good standing.
        greeting: A function that succeeds on a worker which can reach every ps.
        check_ps: Looks at each ps, and returns the failure to report if one has failed.
        evict: Gives up on the task at the far end of a link, for a reason.
        kill_timeout: Seconds that an aborted call gets to end.
        restart: Replaces a task's process, if psclient started it.
    """

    queue: CoordinatedClosureQueue
    cancellation_manager: CancellationManager
    per_worker_registry: PerWorkerRegistry
    channels: Mapping[Task, EagerChannel]
    operands: OperandCache
    greeting: Any
    check_ps: Callable[[], BaseException | None]
    evict: Callable[[ProbedChannel, str], None]
    kill_timeout: float
    restart: Callable[[Task], None]


class WorkerSession:
    """The `Runner` of one worker. It decides whether a failure is the closure's or a machine's."""

    def __init__(self, channel: ProbedChannel, workplace: SessionContext) -> None:
        self.channel = channel
        self.lost: str | None = None
        self._workplace = workplace
        self._runner: RemoteRunner | None = None
        index = channel.task.index
        wake = functools.partial(workplace.queue.wake, index)
        self.store = ReplicaStore(workplace.per_worker_registry, channel.task, wake, self._blame)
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
                    self.channel, place.channels, place.operands, self.store, self._escalate
                )
            wanted = place.queue.held_by(self.channel.task.index)
            self._runner.cache.keep_only(wanted)
            self._runner.cache.send_missing(wanted)
        except tf.errors.OpError as error:
            self._blame(error)
            return place.evict(self.channel, f"could not be set up: {error.message}")
        with dispatching_to(self.store):
            self.store.build_missing()
        place.operands.release_unwanted()

    def run(self, call: Sequence[Closure], scope: CancelScope) -> CallReport:
        assert self._runner
        # Machines often go together. A retry must not be charged for each that has already gone.
        if call[0].losses and (problem := self.channel.problem()):
            self._workplace.evict(self.channel, problem)
        if self.lost:
            return CallReport()
        try:
            self._runner.finished = []
            self._make_room(self._runner.cache, call[0])
            report = self._runner.run(call, scope)
        except Exception as error:
            report = CallReport(error=error)
        verdict = self._blame(report.error) if report.error else None
        if verdict and verdict.lost:
            verdict = verdict._replace(results=self._runner.finished)
        return verdict._replace(steps=report.steps) if verdict else report

    def free(self, channels: Mapping[Task, EagerChannel]) -> None:
        """Frees what this shift has left on the servers, as far as `channels` reach them."""
        self.store.clear()
        if self._runner:
            self._runner.controls.close({**self._workplace.channels, **channels})

    def _make_room(self, cache: WorkerCache, closure: Closure) -> None:
        """Frees the copies that the call's dispatch has evicted, and sends those that it needs."""
        if cache.handles:
            cache.keep_only(
                self._workplace.queue.held_by(self.channel.task.index) | {*closure.cached_values}
            )
        cache.send_missing(closure.cached_values)

    def _escalate(self, ended: threading.Event) -> None:
        place = self._workplace
        if not ended.wait(Deadline(place.kill_timeout).remaining()) and not self.lost:
            late = f"has not stopped a cancelled call within kill_timeout={place.kill_timeout} s"
            place.evict(self.channel, late)
            place.restart(self.channel.task)

    def _greet(self) -> None:
        deadline = Deadline(_GREETING_SECONDS)
        while True:
            try:
                self.channel.call(self._workplace.greeting, [], _GREETING_TIMEOUT)
                return
            except tf.errors.OpError as error:
                if isinstance(error, ChannelError) or deadline.passed():
                    raise
            time.sleep(0.1)

    def _blame(self, error: BaseException) -> CallReport | None:
        """What to report if a machine caused `error`. The machines are asked, not the message."""
        problem = None if self.lost else self.channel.problem()
        if not problem and (ps_failure := self._workplace.check_ps()):
            if self._runner:
                self._runner.controls.fence_survivors(self._workplace.channels)
            return CallReport(error=ps_failure)
        if not problem and health.is_transport_error(error):
            problem = f"lost touch with the cluster ({' '.join(str(error).split())})"
        if problem:
            self._workplace.evict(self.channel, problem)
        if not self.lost:
            return None
        if isinstance(error, ChannelError) and not error.delivered:
            return CallReport()
        return CallReport(lost=self.lost)
